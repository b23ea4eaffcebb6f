"use strict";
// Draws one scene: the browser lays the cards out in a grid, and lines are then drawn between them.

const SVG = "http://www.w3.org/2000/svg";
const FATES = { survivor: "✓ kept", lost: "✕ lost", undecided: "? undecided", trunk: "main line" };
const STRUCTURE = ["fork", "merge", "rollback"];
const BEND = 10;
const NARROW = 560; // a frame that has no room for lanes side by side
const PAPER = { width: 690, height: 760 }; // what is left of an A4 or Letter page under the headline

// Strings among the children become text nodes. Nothing on this page parses markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function shape(tag, attributes, text = "") {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function place(node, row, column) {
  node.style.gridRow = row;
  node.style.gridColumn = column;
  return node;
}

function stepBadge(atFault, number) {
  return element("span", atFault ? "step fault" : "step", `${number}`);
}

// Long names break after a slash or a colon, not in the middle of a word.
function breakable(text) {
  return text.split(/(?<=[/:_])/).flatMap((part) => [part, document.createElement("wbr")]);
}

function laneHead(lane, withUnit) {
  const head = element(
    "div",
    `head ${lane.fate}`,
    element("b", "", lane.name),
    element("span", "fate", FATES[lane.fate]),
    withUnit && lane.unit && element("small", "", ...breakable(lane.unit)),
  );
  head.title = lane.unit ? `${lane.name} of ${lane.unit}` : lane.name;
  return head;
}

// A key, with the part marked in which it differs from another of the proof.
function keyOf(key, keys) {
  const other = keys.find((each) => each !== key);
  if (!other) return breakable(key);
  const [mine, theirs] = [key, other].map((text) => text.split(/([^\p{L}\p{N}])/u));
  const shared = Math.min(mine.length, theirs.length);
  let [head, tail] = [0, 0];
  while (head < shared && mine[head] === theirs[head]) head++;
  while (head + tail < shared && mine.at(-1 - tail) === theirs.at(-1 - tail)) tail++;
  const part = (from, to) => breakable(mine.slice(from, to).join(""));
  const end = mine.length - tail;
  return [...part(0, head), head < end && element("mark", "", ...part(head, end)), ...part(end)];
}

function cardOf(row, scene, proof, keys) {
  const lane = scene.lanes[row.lane];
  const atFault = row.position === scene.fault;
  const index = proof.findIndex((step) => step.position === row.position);
  const step = proof[index];
  const details = [
    row.key && element("small", "", "key ", ...keyOf(row.key, step && row.type === "effect" ? keys : [])),
    ...row.facts.map((fact) => element("small", "", ...breakable(fact))),
    row.cause && element("div", "cause", row.cause),
  ];
  const card = element(
    "div",
    `card ${row.type} ${lane.fate}`,
    element("div", "act", element("b", "", row.verb), " ", ...breakable(row.what)),
    ...(row.minor ? [] : details),
    step && element("div", "role", stepBadge(atFault, index + 1), element("span", "", step.role)),
    row.tainted && element("div", "role", `so ${lane.name} must be re-derived too`),
    ...row.owed.map((task) => element("div", "owed", "owed: ", ...breakable(task))),
  );
  card.classList.toggle("minor", row.minor);
  card.classList.toggle("proof", Boolean(step));
  card.classList.toggle("fault", atFault);
  card.classList.toggle("tainted", row.tainted);
  card.dataset.position = row.position;
  card.title = `line ${row.line}: ${lane.name} ${row.type} ${step?.detail ?? row.full}`;
  return card;
}

// Where the row is in the record, and when. The date stands wherever it changes.
function whereAndWhen(rows, index) {
  const row = rows[index];
  const day = row.day !== rows.slice(0, index).findLast((above) => above.day)?.day && row.day;
  const parts = [row.file ? `${row.file}:${row.line}` : `line ${row.line}`, ...row.numbers.slice(0, row.minor ? 1 : 2)];
  return [...parts, day, (day || !row.minor) && row.time].filter(Boolean);
}

function drawScene(frame, scene, proof) {
  const proven = scene.rows.filter((row) => proof.some((step) => step.position === row.position));
  const keys = proven.filter((row) => row.type === "effect" && row.key).map((row) => row.key);
  const cards = scene.rows.map((row) => cardOf(row, scene, proof, keys));
  const grid = element("div", "grid");
  const lines = shape("svg", { class: "lines", "aria-hidden": "true" });
  frame.replaceChildren(grid);
  const stacked = frame.offsetWidth < NARROW;
  const bands = (stacked ? layOutStack : layOutLanes)(grid, scene, cards, lines);
  pin(frame, grid);

  const layout = { scene, columns: bands.map(boxOf), boxes: cards.map(boxOf) };
  if (stacked) {
    const rows = scene.rows.map((row) => ({ ...row, lane: 0 }));
    lines.append(...arrows({ ...layout, scene: { ...scene, rows, lanes: scene.lanes.slice(0, 1) } }));
  } else {
    lines.append(...lifelines(layout), ...arrows(layout));
  }
}

function layOutLanes(grid, { lanes, rows }, cards, lines) {
  const widths = lanes.map((_, column) => {
    const own = (row, index) => row.lane === column && !row.minor && (cards[index].matches(".proof") || !STRUCTURE.includes(row.type));
    return rows.some(own) ? `minmax(150px, ${lanes.length > 2 ? 250 : 340}px)` : "minmax(96px, 130px)";
  });
  grid.style.gridTemplateColumns = `max-content ${widths.join(" ")}`;
  const withUnit = new Set(lanes.map((lane) => lane.unit).filter(Boolean)).size > 1;
  const heads = lanes.map((lane, column) => place(laneHead(lane, withUnit), 1, column + 2));
  const bands = lanes.map((lane, column) =>
    place(element("div", `band ${lane.fate}`), `2 / span ${rows.length + 1}`, column + 2),
  );
  grid.append(...bands, lines, place(element("div", "corner"), 1, "1 / -1"), ...heads);
  for (const [index, row] of rows.entries()) {
    const [where, ...rest] = whereAndWhen(rows, index);
    const gutter = element("div", "gutter", where, ...rest.map((text) => element("small", "", text)));
    grid.append(place(gutter, index + 2, 1), place(cards[index], index + 2, row.lane + 2));
  }
  return bands;
}

// One column, in which each card names its branch.
function layOutStack(grid, { lanes, rows }, cards, lines) {
  const band = place(element("div", "band"), `1 / span ${rows.length}`, 1);
  grid.classList.add("stack");
  grid.append(band, lines);
  for (const [index, row] of rows.entries()) {
    const { name, fate } = lanes[row.lane];
    const who = element("b", fate, name, fate !== "trunk" && ` ${FATES[fate]}`);
    cards[index].prepend(element("small", "who", who, ...whereAndWhen(rows, index).map((text) => ` · ${text}`)));
    grid.append(place(cards[index], index + 1, 1));
  }
  return [band];
}

// Printing lays the page out again with no script to move the lines, so the grid keeps the
// sizes that they were drawn for, and is scaled to the paper as a whole.
function pin(frame, grid) {
  const { gridTemplateColumns, gridTemplateRows } = getComputedStyle(grid);
  Object.assign(grid.style, { gridTemplateColumns, gridTemplateRows, width: "min-content" });
  const fitsHeight = Math.max(0.6, PAPER.height / grid.offsetHeight);
  const scale = Math.min(1, PAPER.width / grid.offsetWidth, fitsHeight);
  frame.style.setProperty("--paper-scale", scale);
  frame.style.setProperty("--paper-height", `${grid.offsetHeight * scale}px`);
}

function boxOf(node) {
  const { offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height } = node;
  return { left, top, right: left + width, bottom: top + height, x: left + width / 2, y: top + height / 2 };
}

// Straight stretches through these points, with rounded corners.
function route(...points) {
  const towards = ([x, y], [toX, toY]) => {
    const length = Math.hypot(toX - x, toY - y) || 1;
    const share = Math.min(BEND, length / 2) / length;
    return [x + (toX - x) * share, y + (toY - y) * share];
  };
  const corners = points
    .slice(1, -1)
    .map((corner, index) => `L${towards(corner, points[index])}Q${corner} ${towards(corner, points[index + 2])}`);
  return `M${points[0]}${corners.join("")}L${points.at(-1)}`;
}

function* lifelines({ scene, columns, boxes }) {
  for (const [column, lane] of scene.lanes.entries()) {
    const { x, top, bottom } = columns[column];
    const points = lane.start === null ? [[x, top]] : [[boxes[lane.start].x, boxes[lane.start].y], [x, boxes[lane.start].y]];
    const lastRow = scene.rows.findLastIndex((row) => row.lane === column);
    const end = lane.end === null ? bottom : boxes[Math.max(lane.end, lastRow)].y;
    const style = { class: `life ${lane.fate}` };
    if (lane.wins !== null && lane.wins === lane.end && lastRow < lane.wins) {
      yield shape("path", { ...style, d: route(...points, [x, end], [boxes[lane.wins].x, end]) });
      continue;
    }
    yield shape("path", { ...style, d: route(...points, [x, end]) });
    if (lane.wins !== null) {
      yield shape("path", { ...style, d: route([x, boxes[lane.wins].y], [boxes[lane.wins].x, boxes[lane.wins].y]) });
    }
    if (lane.fate === "lost" && lane.end !== null && lastRow < lane.end) {
      yield shape("path", { class: "stop", d: `M${x - 5} ${end - 5}l10 10m0 -10l-10 10` });
    }
  }
}

// A row holds one card, so an arrow is free to leave sideways. It then comes down on its target,
// or runs down the gap between two lanes if other cards are in the way.
function* arrows({ scene, columns, boxes }) {
  const inGap = new Map();
  const labelled = new Set();
  for (const arrow of scene.arrows.toSorted((one, other) => one.fault - other.fault)) {
    const [from, to] = [boxes[arrow.from], boxes[arrow.to]];
    const [source, target] = [scene.rows[arrow.from], scene.rows[arrow.to]];
    if (arrow.kind === "same" && (source.minor || target.minor)) continue;
    const way = target.lane >= source.lane ? 1 : -1;
    const start = [way > 0 ? from.right : from.left, from.y];
    const blocked = scene.rows.slice(arrow.from, arrow.to).some((row) => row.lane === target.lane);
    const style = `${arrow.kind}${arrow.fault ? " fault" : ""}${source.minor || target.minor ? " minor" : ""}`;
    let points, tip;
    if (blocked) {
      const side = target.lane === source.lane ? 1 : -way;
      const gap = target.lane * 2 + side;
      inGap.set(gap, (inGap.get(gap) ?? 0) + 1);
      const column = columns[target.lane];
      const x = (side > 0 ? column.right : column.left) + side * (3 + 4 * (inGap.get(gap) % 3));
      const edge = side > 0 ? to.right : to.left;
      points = [start, [x, from.y], [x, to.y], [edge + side * 7, to.y]];
      tip = `M${edge} ${to.y}l${side * 9} -5v10Z`;
    } else {
      const x = way > 0 ? to.left + 26 : to.x + 12;
      points = [start, [x, from.y], [x, to.top - 7]];
      tip = `M${x} ${to.top}l-5 -9h10Z`;
    }
    yield shape("path", { class: `arrow ${style}`, d: route(...points) });
    yield shape("path", { class: `tip ${style}`, d: tip });

    const rivalLabel = scene.arrows.some((other) => other.fault && other.from === arrow.from);
    if (arrow.fault || !(rivalLabel || source.minor || target.minor)) {
      const spot = `${arrow.from} ${way}`;
      const noRoom = source.lane === target.lane && target.lane === scene.lanes.length - 1;
      const actor = source.lane === target.lane ? "" : ` by ${scene.lanes[target.lane].label}`;
      const position = { x: start[0] + way * 10, "text-anchor": way > 0 ? "start" : "end" };
      if (!labelled.has(spot) && !noRoom) {
        yield shape("text", { class: `label ${style}`, y: from.y - 7, ...position }, arrow.label.replace(/ by$/, () => actor));
      }
      labelled.add(spot);
    }
  }
}
