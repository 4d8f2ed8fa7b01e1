// Markdown as DOM nodes. A model's output is untrusted: it only ever becomes text nodes, and the one attribute that it
// can set is the http(s) address of a link. An image becomes a link, so nothing is fetched.

/** How deep lists, quotations and emphasis nest. Past it, their marks stay text. */
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;

const FENCE = /^( {0,3})(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;
const SPAN =
  /\\([!-/:-@[-`{-~])|(`+)|!?\[([^[\]]{0,500})\]\(((?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"]{0,200}")?\)|(https?:\/\/[^\s<>`*"]{1,2000})|(\*+|_+|~+)|\n/g;

/** The source of each block that an element shows. */
const shown = new WeakMap();

/** Shows `text` in `parent`. Blocks that have not changed keep their nodes, and so any selection in them. */
export function render(parent, text) {
  const before = shown.get(parent) ?? [];
  const now = blocks(text.split(/\r\n?|\n/), 0);
  let same = 0;
  while (same < now.length && now[same].source === before[same]) same++;
  while (parent.childElementCount > same) parent.lastElementChild.remove();
  for (const block of now.slice(same)) parent.append(block.build());
  shown.set(parent, now.map((block) => block.source));
}

function element(tag, children = [], properties = {}) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  // Last, since with dir="auto" each new child has the browser look at all the others.
  return Object.assign(node, properties);
}

/** Each reader takes the lines and a start, and returns nothing, or its block's end and a way to build it. */
function blocks(lines, depth) {
  const readers = depth < MAX_DEPTH ? [code, heading, rule, quotation, list, table, paragraph] : [paragraph];
  const found = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    let block;
    readers.find((reader) => (block = reader(lines, at, depth)));
    found.push({ source: lines.slice(at, block.end).join("\n"), build: block.build });
    at = block.end;
  }
  return found;
}

const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.build());
const indent = (line) => line.search(/[^ ]|$/);
const interrupts = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));

/** The first line from `at` on that fails `test`. */
function skip(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function code(lines, at) {
  const [, margin, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
  const end = skip(lines, at + 1, (line) => !closes(line));
  const build = () => {
    const text = lines.slice(at + 1, end).map((line) => line.slice(Math.min(margin.length, indent(line))));
    const copy = element("button", ["Copy"], { type: "button", className: "copy" });
    const caption = element("figcaption", [element("span", [language.slice(0, 24)]), copy]);
    return element("figure", [caption, element("pre", [element("code", [text.join("\n")])], { tabIndex: 0 })]);
  };
  return { end: end + 1, build };
}

function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  // The page has the first two levels.
  return match && { end: at + 1, build: () => element(`h${Math.min(match[1].length + 2, 6)}`, inline(match[2])) };
}

function rule(lines, at) {
  return RULE.test(lines[at]) && { end: at + 1, build: () => element("hr") };
}

function quotation(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inside = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && { end, build: () => element("blockquote", nested(inside(), depth)) };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const isOrdered = (item) => item[2].length > 1;
  const items = [];
  let end = at;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && isOrdered(item) === isOrdered(first); ) {
    if (RULE.test(lines[end])) break;
    // Models indent what is inside an item by as little as two spaces, whatever its mark.
    const isInside = (line, n) =>
      !line.trim() || line[0] === "\t" || indent(line) >= item[1].length + 2 || (lines[n - 1].trim() && !interrupts(line));
    const next = skip(lines, end + 1, isInside);
    const dedent = (line) => line.slice(line[0] === "\t" ? 1 : Math.min(indent(line), item[0].length));
    items.push([lines[end].slice(item[0].length), ...lines.slice(end + 1, next).map(dedent)]);
    end = next;
  }
  const build = () => {
    const children = items.map((item) => element("li", nested(item, depth)));
    return isOrdered(first) ? element("ol", children, { start: parseInt(first[2], 10) }) : element("ul", children);
  };
  return { end, build };
}

function cells(line) {
  const inside = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inside.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const rules = cells(lines[at + 1]);
  if (rules.length > MAX_COLUMNS || !rules.every((cell) => /^:?-+:?$/.test(cell))) return;
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const alignment = (rule = "") => (!rule.endsWith(":") ? "" : rule.startsWith(":") ? "center" : "right");
  const row = (tag, line) =>
    element("tr", cells(line).map((cell, n) => element(tag, inline(cell), { className: alignment(rules[n]) })));
  const build = () => {
    const body = element("tbody", lines.slice(at + 2, end).map((line) => row("td", line)));
    const whole = element("table", [element("thead", [row("th", lines[at])]), body]);
    return element("div", [whole], { className: "table", tabIndex: 0 });
  };
  return { end, build };
}

function paragraph(lines, at) {
  const end = skip(lines, at + 1, (line, n) => line.trim() && !interrupts(line) && !table(lines, n));
  return { end, build: () => element("p", inline(lines.slice(at, end).join("\n").trim()), { dir: "auto" }) };
}

function link(address, children) {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return;
  const { href } = new URL(address);
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** Nodes and strings for a block's text, in one pass. */
function inline(text, inLink = false) {
  const nodes = [];
  /** Emphasis that is open: its mark, and where that stands in `nodes`. */
  const open = [];
  /** Runs of backticks that nothing closes. */
  const unclosed = new Set();
  const pattern = new RegExp(SPAN);
  let done = 0;
  for (let match; (match = pattern.exec(text)); done = pattern.lastIndex) {
    const [whole, escaped, ticks, label, target, address, run] = match;
    nodes.push(text.slice(done, match.index));
    if (ticks) {
      const closer = new RegExp(`(?<!\`)\`{${ticks.length}}(?!\`)`, "g");
      closer.lastIndex = pattern.lastIndex;
      const end = !unclosed.has(ticks) && closer.exec(text);
      if (end) {
        nodes.push(element("code", [text.slice(pattern.lastIndex, end.index)]));
        pattern.lastIndex = closer.lastIndex;
      } else {
        unclosed.add(ticks);
        nodes.push(ticks);
      }
    } else if (target) {
      nodes.push(link(target, label ? inline(label, true) : [target]) ?? whole);
    } else if (address && !inLink) {
      const bare = address.replace(address.includes("(") ? /[.,;:!?']{1,9}$/ : /[.,;:!?')\]]{1,9}$/, "");
      nodes.push(link(bare, [bare]) ?? bare);
      pattern.lastIndex = match.index + bare.length;
    } else if (run) {
      emphasize(nodes, open, run, text[match.index - 1] ?? " ", text[pattern.lastIndex] ?? " ");
    } else {
      nodes.push(escaped ?? (whole === "\n" ? element("br") : whole));
    }
  }
  nodes.push(text.slice(done));
  return nodes.filter((node) => node !== "");
}

/** Closes what a run of marks can close, and opens with the rest. `before` and `after` are its neighbours. */
function emphasize(nodes, open, run, before, after) {
  const [mark, word] = [run[0], /[\p{L}\p{N}]/u];
  // A single star between two words is more often a product, as in 2*3*4.
  const isInWord = word.test(before) && word.test(after) && (mark === "_" || run === "*");
  const isMark = (mark === "~" ? run.length === 2 : run.length <= 3) && !isInWord;
  while (isMark && run && /\S/.test(before)) {
    const index = open.findLastIndex((opener) => opener.mark === mark);
    if (index < 0) break;
    const { at } = open[index];
    const used = Math.min(2, run.length, nodes[at].length);
    nodes.push(element(mark === "~" ? "del" : used === 2 ? "strong" : "em", nodes.splice(at + 1)));
    nodes[at] = nodes[at].slice(used);
    run = run.slice(used);
    open.length = nodes[at] ? index + 1 : index;
  }
  if (isMark && run && /\S/.test(after) && open.length < MAX_DEPTH) open.push({ mark, at: nodes.length });
  nodes.push(run);
}
