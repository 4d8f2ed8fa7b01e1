"""`POST /render`, which turns a model's Markdown into HTML for the chat page."""

import html
import re

import pytest

# One or more cases for each section of CommonMark 0.31, and for GitHub's extensions.
COMMONMARK = {
    "\tlet\tx": "<pre><code>let\tx</code></pre>",
    r"\*not\* 1\. \<b\> \a": r"<p>*not* 1. &lt;b&gt; \a</p>",
    r"\[1\] \[see above\] a***b***c": "<p>[1] [see above] a<em><strong>b</strong></em>c</p>",
    "&copy; &#233; &#x41; &nope;": "<p>© é A &amp;nope;</p>",
    "one\n\n* * *\n\ntwo": "<p>one</p><hr /><p>two</p>",
    "## Tides ##\n####### seven": "<h2>Tides</h2><p>####### seven</p>",
    "Tides\n===\nEbb\n---": "<h1>Tides</h1><h2>Ebb</h2>",
    "````text\n```\n<x>\n````": '<pre><code class="language-text">```&lt;x&gt;</code></pre>',
    "~~~\nnever closed": "<pre><code>never closed</code></pre>",
    '[Map]\n\n[map]: <https://a.example/m n> "Old"': '<p><a href="https://a.example/m%20n" title="Old">Map</a></p>',
    "> one\n>\n> > two": "<blockquote><p>one</p><blockquote><p>two</p></blockquote></blockquote>",
    "7) a\n8) b\n   - c": '<ol start="7"><li>a</li><li>b<ul><li>c</li></ul></li></ol>',
    "- a\n\n- b\n+ c": "<ul><li><p>a</p></li><li><p>b</p></li></ul><ul><li>c</li></ul>",
    "`` a`b `` `*c*`": "<p><code>a`b</code> <code>*c*</code></p>",
    "***a** b* _c_ d_e_f * g *": "<p><em><strong>a</strong> b</em> <em>c</em> d_e_f * g *</p>",
    "**H**yper**T**ext __two words__": "<p><strong>H</strong>yper<strong>T</strong>ext <strong>two words</strong></p>",
    "[*a*](https://a.example/(b))": '<p><a href="https://a.example/(b)"><em>a</em></a></p>',
    "<me@a.example>": '<p><a href="mailto:me@a.example">me@a.example</a></p>',
    "a  \nb\\\nc": "<p>a<br />b<br />c</p>",
    "~~gone~~": "<p><del>gone</del></p>",
    "| a |\n| - |\n| b \\| c |": (
        "<table><thead><tr><th>a</th></tr></thead><tbody><tr><td>b | c</td></tr></tbody></table>"
    ),
}
UNCHANGED = [
    "2**3 + 4**2",
    "x**2 + y**2 = (a+b)**2 + c**2",
    "2*3*4 and width*height*depth",
    "__init__ and __main__.py",
    "5~10 or 20~30",
    r"C:\Users\me\.ssh",
    r"C:\_build and .\.venv\Scripts and ~\.config",
    r"\\server\share",
    r"\d+\.\d+",
    "C:\\Temp\\\nnext",
    "It costs $5, or $10 for two, or $5-$7",
    "5 $ or 6 $",
    "$HOME/$USER:${A}_$B",
    "Price ($) and tax ($)",
    r"$\nosuchcommand_1 * a_2 * \{$",
    r"\(\frac{a_1\)",
    r"$\operatorname{<img>}$ $\operatorname{\textless img>}$",
    r"$\begin{matrix} \color{red} 1 & 2 \end{matrix}$",
    r"$\begin{align} 1 \label{main} \end{align}$ $\eqref{main}$",
    "Vec<String> and <std::vector>",
    "<div>\n*a*\n</div>",
    "[a](javascript:alert(1)) and [b](/v1/models)",
    "[1]: notes.txt",
]
FORMULAS = {
    "$a_1 * b_2 * c$": "<msub><mi>b</mi><mn>2</mn></msub>",
    r"so \( x^2 \) is": "<math><msup><mi>x</mi><mn>2</mn></msup></math>",
    "so $ x^2 $ is": "<math><msup><mi>x</mi><mn>2</mn></msup></math>",
    "the $n$th, for $5": "<math><mi>n</mi></math>th, for $5",
    "1. Then\n   \\[\n   a\n   =\n   - b\n   \\]": '<math display="block"><mi>a</mi><mo>=</mo>',
    "> $$\n> a\n> $$": '<math display="block"><mi>a</mi></math>',
    "```math\n\\sqrt{2}\n```": "<msqrt><mn>2</mn></msqrt>",
    "| a | b |\n| - | - |\n| $|x|$ | last |": "</math></td><td>last</td>",
    r"$$\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}$$": "<mtr><mtd><mn>3</mn></mtd>",
    r"$\boxed{42}$": "<mn>42</mn>",
    r"$$\begin{cases} \displaystyle 1 & 2 \\ 3 & 4 \end{cases}$$": "<mn>2</mn></mtd></mtr><mtr>",
    r"$$a \\ b \tag{7}$$": "<mi>a</mi></mtd></mtr><mtr>",
    r"$\operatorname{rank} A < 2$": "&lt;</mo>",
    r"$\begin{cases} 1^& 2 \end{cases}$": "<mn>2</mn>",
    "$50% + 7$": "<mn>7</mn>",
    "`$x$` and\n```\n\\(y\\)\n```": "<code>$x$</code> and</p><pre><code>\\(y\\)</code>",
}
CODE = 'def f():\n\n    return """\nleft\n"""\n'
# Each would take minutes or overflow the stack if the work grew faster than the text, or had no limit of depth.
ENORMOUS = ["*a ", "*", "[", "[a](", "`a`` ", "|-", " ", "_a* ", "\\", "\\(", "$", "$a ", "<", "- ```\n", "http://a"]
DEEP_LATEX = ["{", r"\sqrt", r"\left(", r"\hat", "x^{", r"\frac1", r"\not", r"\sqrt[", r"\bf", r"\boxed"]


def render(server, text):
    return server.json("/render", {"text": text})["html"]


def text_of(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_commonmark(tiny):
    assert {text: render(tiny, text).replace("\n", "") for text in COMMONMARK} == COMMONMARK


def test_signs_and_backslashes_stay(tiny):
    assert [text_of(render(tiny, text)).strip() for text in UNCHANGED] == UNCHANGED


def test_formulas(tiny):
    for text, part in FORMULAS.items():
        assert part in render(tiny, text).replace("\n", "")


@pytest.mark.parametrize("indents", [(3, 3, 3), (3, 0, 3), (3, 0, 0), (2, 2, 2), (4, 4, 4), (0, 0, 0)], ids=str)
def test_code_in_a_list_is_whole_however_it_is_indented(tiny, indents):
    opening, body, closing = (" " * indent for indent in indents)
    code = "".join(body + line for line in CODE.splitlines(keepends=True))
    markup = render(tiny, f"1. Run\n{opening}```python\n{code}{closing}```\n2. Then *rest*")
    assert [text_of(block) for block in re.findall("<pre>.*?</pre>", markup, re.DOTALL)] == [CODE]
    assert "<li>Then <em>rest</em></li>" in markup


def test_a_table_drops_no_cell(tiny):
    markup = render(tiny, "| a | b |\n| - | - |\n| `x|y` | one<br>two |\n| 1 | 2 | 3 |")
    assert re.findall("<td>(.*?)</td>", markup.replace("\n", "")) == ["<code>x|y</code>", "one<br />two", "1", "2 | 3"]


def test_highlighting(tiny):
    for language, code in {"rust": 'if "<a>"', "Shell": 'if "<a>"', "ts": 'if ("<a>")'}.items():
        markup = render(tiny, f"```{language}\n{code}\n```")
        assert '<span class="keyword">if</span>' in markup
        assert '<span class="string">&quot;&lt;a&gt;&quot;</span>' in markup
    assert "<span" not in render(tiny, "```nosuchlanguage\nif 1\n```")
    long_line = "1 + " * 300
    assert render(tiny, f"```py\nif\n{long_line}\n```").endswith(f"if</span>\n{long_line}\n</code></pre>\n")


def test_line_endings_and_a_byte_order_mark_change_nothing(tiny):
    text = "# A\n\n- b\n  ```\nc\n  ```\n\n$$\nd\n$$\n"
    assert render(tiny, "\ufeff" + text.replace("\n", "\r\n")) == render(tiny, text)


def test_limits(tiny):
    def refusal(body, status):
        return tiny.json("/render", body, status)["error"]["message"]

    assert "1 MiB" in refusal({"text": "a" * (2**20 + 1)}, 413)
    assert "`text`" in refusal({"text": 1}, 400)
    for unit in ("> ", "- ", "*a **b "):
        assert "64 levels" in refusal({"text": unit * 10_000 + "c" + "** d*" * 10_000}, 400)
    for unit in ENORMOUS:
        assert "The end" in render(tiny, f"A {unit * 20_000}\n\nThe end")
    for unit in DEEP_LATEX:
        assert "The end" in render(tiny, f"$${unit * (4090 // len(unit))} x$$ The end")
