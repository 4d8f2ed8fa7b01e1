// Renders Markdown as DOM nodes. A model's output is untrusted: it only ever becomes text nodes, and the one attribute
// that it can set is the http(s) address of a link. An image becomes a link, so nothing is fetched.
//
// The work must stay about linear in the text, whatever the text is. That is why the patterns bound their repetitions.

/** How deep lists, quotations and emphasis nest. Past it, their marks stay text. */
const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const MAX_LANGUAGE_CHARS = 24;

// The lines that begin a block.
const FENCE = /^(?<margin> {0,3})(?<fence>`{3,}(?!`)(?=[^`]*$)|~{3,}) *(?<language>\S*)/;
const HEADING = /^ {0,3}(?<hashes>#{1,6}) +(?<title>.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^(?<margin> {0,3})(?<marker>[-*+]|\d{1,9}[.)])(?: {1,4}|$)/;

/** Whatever may be more than plain text within a block. */
const INLINE_SYNTAX = [
  // A backslash before punctuation.
  /\\(?<escaped>[!-/:-@[-`{-~])/,
  /(?<backticks>`+)/,
  // [label](target "title"), or the same as an image. The target may hold one level of parentheses.
  /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /(?<bareUrl>https?:\/\/[^\s<>`*"]{1,2000})/,
  /(?<emphasisRun>\*+|_+|~+)/,
  /\n/,
]
  .map((pattern) => pattern.source)
  .join("|");
const LETTER_OR_DIGIT = /[\p{L}\p{N}]/u;

/** For each element that has been rendered into, the source of each block that it shows. */
const shownSources = new WeakMap();

/** Shows `text` in `parent`. Blocks that have not changed keep their nodes, and so any selection in them. */
export function render(parent, text) {
  const oldSources = shownSources.get(parent) ?? [];
  const blocks = parseBlocks(text.split(/\r\n?|\n/), 0);
  let unchanged = 0;
  while (unchanged < blocks.length && blocks[unchanged].source === oldSources[unchanged]) unchanged++;
  while (parent.childElementCount > unchanged) parent.lastElementChild.remove();
  for (const block of blocks.slice(unchanged)) parent.append(block.build());
  shownSources.set(parent, blocks.map((block) => block.source));
}

/** `children` are nodes, or strings that become text nodes. */
function element(tag, children = [], properties = {}) {
  const node = document.createElement(tag);
  for (const child of children) node.append(child);
  // The properties come last, since with dir="auto" each new child has the browser look at all the others.
  return Object.assign(node, properties);
}

// Blocks
//
// A block parser takes the lines, the index of the line to start at, and the depth of nesting. It returns null if its
// kind of block does not start there. Otherwise it returns {end, build}: the index of the line after the block, and a
// function that makes the block's element.

const BLOCK_PARSERS = [parseCode, parseHeading, parseRule, parseQuotation, parseList, parseTable];

/** Returns {source, build} for each block. */
function parseBlocks(lines, depth) {
  const blocks = [];
  let start = 0;
  while (start < lines.length) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const { end, build } = parseBlock(lines, start, depth);
    blocks.push({ source: lines.slice(start, end).join("\n"), build });
    start = end;
  }
  return blocks;
}

function parseBlock(lines, start, depth) {
  if (depth < MAX_DEPTH) {
    for (const parse of BLOCK_PARSERS) {
      const block = parse(lines, start, depth);
      if (block) return block;
    }
  }
  return parseParagraph(lines, start);
}

const buildNested = (lines, depth) => parseBlocks(lines, depth + 1).map((block) => block.build());
const isBlank = (line) => !line.trim();
const leadingSpaces = (line) => line.search(/[^ ]|$/);
const beginsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, LIST_ITEM].some((pattern) => pattern.test(line));

/** The index of the first line from `start` on that fails `test`, which gets a line and its index. */
function skipWhile(lines, start, test) {
  let index = start;
  while (index < lines.length && test(lines[index], index)) index++;
  return index;
}

/** A block whose closing fence has not come yet runs to the end of the text. */
function parseCode(lines, start) {
  const match = FENCE.exec(lines[start]);
  if (!match) return null;
  const { margin, fence, language } = match.groups;
  const isClosingFence = (line) => line.trim().startsWith(fence) && isBlank(line.replaceAll(fence[0], ""));
  const closing = skipWhile(lines, start + 1, (line) => !isClosingFence(line));
  const build = () => {
    const removeMargin = (line) => line.slice(Math.min(margin.length, leadingSpaces(line)));
    const code = lines.slice(start + 1, closing).map(removeMargin).join("\n");
    const copyButton = element("button", ["Copy"], { type: "button", className: "copy" });
    const caption = element("figcaption", [element("span", [language.slice(0, MAX_LANGUAGE_CHARS)]), copyButton]);
    return element("figure", [caption, element("pre", [element("code", [code])], { tabIndex: 0 })]);
  };
  return { end: closing + 1, build };
}

function parseHeading(lines, start) {
  const match = HEADING.exec(lines[start]);
  if (!match) return null;
  // The page itself uses h1 and h2, and HTML ends at h6.
  const level = Math.min(match.groups.hashes.length + 2, 6);
  return { end: start + 1, build: () => element(`h${level}`, parseInline(match.groups.title)) };
}

function parseRule(lines, start) {
  if (!RULE.test(lines[start])) return null;
  return { end: start + 1, build: () => element("hr") };
}

function parseQuotation(lines, start, depth) {
  const end = skipWhile(lines, start, (line) => QUOTE.test(line));
  if (end === start) return null;
  const build = () => {
    const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
    return element("blockquote", buildNested(quoted, depth));
  };
  return { end, build };
}

function parseList(lines, start, depth) {
  const first = LIST_ITEM.exec(lines[start]);
  if (!first) return null;
  const isNumbered = (match) => match.groups.marker.length > 1;
  const items = [];
  let end = start;
  while (end < lines.length) {
    const match = LIST_ITEM.exec(lines[end]);
    if (!match || isNumbered(match) !== isNumbered(first) || RULE.test(lines[end])) break;
    const item = parseListItem(lines, end, match);
    items.push(item.lines);
    end = item.end;
  }
  const build = () => {
    const children = items.map((itemLines) => element("li", buildNested(itemLines, depth)));
    if (!isNumbered(first)) return element("ul", children);
    return element("ol", children, { start: parseInt(first.groups.marker, 10) });
  };
  return { end, build };
}

/** `match` is that of LIST_ITEM at `start`. Returns the item's end, and its lines without the marker and the indent. */
function parseListItem(lines, start, match) {
  const markerWidth = match[0].length;
  const belongsToItem = (line, index) => {
    // Models indent what is inside an item by as little as two spaces, whatever its marker.
    const isIndented = line[0] === "\t" || leadingSpaces(line) >= match.groups.margin.length + 2;
    return isBlank(line) || isIndented || (!isBlank(lines[index - 1]) && !beginsBlock(line));
  };
  const end = skipWhile(lines, start + 1, belongsToItem);
  const dedent = (line) => line.slice(line[0] === "\t" ? 1 : Math.min(leadingSpaces(line), markerWidth));
  return { end, lines: [lines[start].slice(markerWidth), ...lines.slice(start + 1, end).map(dedent)] };
}

/** Splits a row at the bars that have no backslash before them. */
function tableCells(line) {
  const withoutOuterBars = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return withoutOuterBars.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** The CSS class of a column, from its cell in the row of dashes. */
function alignmentClass(dashes = "") {
  if (!dashes.endsWith(":")) return "";
  return dashes.startsWith(":") ? "center" : "right";
}

/** A table is a row of headings, a row of dashes, and the rows of its body. */
function parseTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("|")) return null;
  const dashes = tableCells(lines[start + 1]);
  if (dashes.length > MAX_COLUMNS || !dashes.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const end = skipWhile(lines, start + 2, (line) => line.includes("|"));
  const buildRow = (cellTag, line) => {
    const buildCell = (text, column) =>
      element(cellTag, parseInline(text), { className: alignmentClass(dashes[column]) });
    return element("tr", tableCells(line).map(buildCell));
  };
  const build = () => {
    const head = element("thead", [buildRow("th", lines[start])]);
    const body = element("tbody", lines.slice(start + 2, end).map((line) => buildRow("td", line)));
    return element("div", [element("table", [head, body])], { className: "table", tabIndex: 0 });
  };
  return { end, build };
}

/** Any line that is not blank can begin a paragraph. */
function parseParagraph(lines, start) {
  const continues = (line, index) => !isBlank(line) && !beginsBlock(line) && !parseTable(lines, index);
  const end = skipWhile(lines, start + 1, continues);
  return { end, build: () => element("p", parseInline(lines.slice(start, end).join("\n").trim()), { dir: "auto" }) };
}

// Inline text

/** Returns null for anything but a valid http or https address. */
function link(address, children) {
  if (!/^https?:\/\//i.test(address) || !URL.canParse(address)) return null;
  const { href } = new URL(address);
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** Punctuation at the end of a bare address belongs to the sentence. So does a bracket, unless it has a "(". */
function withoutTrailingPunctuation(url) {
  return url.replace(url.includes("(") ? /[.,;:!?']{1,9}$/ : /[.,;:!?')\]]{1,9}$/, "");
}

/** The index of the next run of exactly so many backticks, or -1. */
function findBackticks(text, start, count) {
  const pattern = new RegExp(`(?<!\`)\`{${count}}(?!\`)`, "g");
  pattern.lastIndex = start;
  return pattern.exec(text)?.index ?? -1;
}

/** Turns a block's text into nodes and strings, in one pass. */
function parseInline(text, { insideLink = false } = {}) {
  const nodes = [];
  const openEmphases = [];
  /** The runs of backticks that nothing closes, so that each is searched for only once. */
  const unclosedBackticks = new Set();
  const pattern = new RegExp(INLINE_SYNTAX, "g");
  let position = 0;
  while (true) {
    pattern.lastIndex = position;
    const match = pattern.exec(text);
    if (!match) break;
    const { escaped, backticks, label, target, bareUrl, emphasisRun } = match.groups;
    nodes.push(text.slice(position, match.index));
    position = pattern.lastIndex;
    if (backticks) {
      const closing = unclosedBackticks.has(backticks) ? -1 : findBackticks(text, position, backticks.length);
      if (closing >= 0) {
        nodes.push(element("code", [text.slice(position, closing)]));
        position = closing + backticks.length;
      } else {
        unclosedBackticks.add(backticks);
        nodes.push(backticks);
      }
    } else if (target) {
      const children = label ? parseInline(label, { insideLink: true }) : [target];
      nodes.push(link(target, children) ?? match[0]);
    } else if (bareUrl && !insideLink) {
      const url = withoutTrailingPunctuation(bareUrl);
      nodes.push(link(url, [url]) ?? url);
      position = match.index + url.length;
    } else if (emphasisRun) {
      addEmphasisRun(nodes, openEmphases, emphasisRun, text[match.index - 1] ?? " ", text[position] ?? " ");
    } else if (match[0] === "\n") {
      nodes.push(element("br"));
    } else {
      nodes.push(escaped ?? match[0]);
    }
  }
  nodes.push(text.slice(position));
  return nodes.filter((node) => node !== "");
}

/**
 * Handles a run of `*`, `_` or `~`, whose neighbouring characters are `before` and `after`. It closes what it can
 * close, and the rest of it may open a new emphasis.
 *
 * Each of `openEmphases` is {mark, nodeIndex}. Its run stands in `nodes` as text, and loses marks as they are closed.
 */
function addEmphasisRun(nodes, openEmphases, run, before, after) {
  const mark = run[0];
  const hasValidLength = mark === "~" ? run.length === 2 : run.length <= 3;
  // Within a word, underscores are more often part of a name, and a single star a multiplication, as in 2*3*4.
  const isPartOfWord = LETTER_OR_DIGIT.test(before) && LETTER_OR_DIGIT.test(after) && (mark === "_" || run === "*");
  const isEmphasis = hasValidLength && !isPartOfWord;
  const canClose = isEmphasis && /\S/.test(before);
  const canOpen = isEmphasis && /\S/.test(after);

  let remaining = run;
  while (canClose && remaining) {
    const openerIndex = openEmphases.findLastIndex((opener) => opener.mark === mark);
    if (openerIndex < 0) break;
    const { nodeIndex } = openEmphases[openerIndex];
    const usedMarks = Math.min(2, remaining.length, nodes[nodeIndex].length);
    const content = nodes.splice(nodeIndex + 1);
    nodes.push(element(emphasisTag(mark, usedMarks), content));
    nodes[nodeIndex] = nodes[nodeIndex].slice(usedMarks);
    remaining = remaining.slice(usedMarks);
    // Whatever was opened inside can no longer be closed. The opener itself stays while it has marks.
    openEmphases.length = nodes[nodeIndex] ? openerIndex + 1 : openerIndex;
  }
  if (canOpen && remaining && openEmphases.length < MAX_DEPTH) openEmphases.push({ mark, nodeIndex: nodes.length });
  nodes.push(remaining);
}

function emphasisTag(mark, markCount) {
  if (mark === "~") return "del";
  return markCount === 2 ? "strong" : "em";
}
