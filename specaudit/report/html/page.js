// The list, the words beside the picture, and the keys. The address says what is shown.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const items = [...content.findings, ...content.units];
const about = new Map(content.rules.map((rule) => [rule.name, rule.about]));
const links = new Map(items.map((item) => [item, linkTo(item)]));
let current = null;
let reconnect = () => {};

function counted(number, noun, plural = `${noun}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;
}

// Our own sentences put names of options and fields between backticks.
function prose(text) {
  return text.split(/`([\w -]+)`/).map((part, index) => (index % 2 ? element("code", "", part) : part));
}

function kindBadge(finding) {
  return element("span", `badge ${finding.kind}`, finding.certain ? finding.kind : `possible ${finding.kind}`);
}

function anchor(id, ...children) {
  const link = element("a", "", ...children);
  link.href = `#${id}`;
  return link;
}

function linkTo(item) {
  const place = element("small", "place", element("bdi", "", item.place));
  if (!item.rule) return anchor(item.id, element("b", "", item.name), place);
  const title = element("span", "title", kindBadge(item), element("b", "", item.rule));
  return anchor(item.id, title, element("span", "message", item.message), place);
}

function section(heading, ...children) {
  return element("section", "", element("h2", "", heading), ...children);
}

function table(rows) {
  const cell = (value) =>
    typeof value === "number" ? element("td", "number", value.toLocaleString("en")) : element("td", "", value);
  return element("table", "", ...rows.map((row) => element("tr", "", ...row.map(cell))));
}

function cardAt(position) {
  return byId("picture").querySelector(`[data-position="${position}"]`);
}

function proofStep(step, index) {
  const button = element(
    "button",
    "",
    element("span", "role", stepBadge(step, index + 1), element("b", "", step.role)),
    element("code", "", `${step.actor} ${step.type} ${step.detail}`),
    element("small", "", step.place, step.at && `, at ${step.at}`, step.origin && `, in ${step.origin}`),
  );
  const light = (on) => () => cardAt(step.position).classList.toggle("lit", on);
  button.onfocus = button.onmouseenter = light(true);
  button.onblur = button.onmouseleave = light(false);
  button.onclick = () => cardAt(step.position).scrollIntoView({ block: "center", inline: "nearest" });
  return element("li", step.primary ? "fault" : "", button);
}

function findingWords(finding) {
  const kin = content.findings.filter((other) => other !== finding && other.cause === finding.cause);
  const kinLink = (other) => element("li", "", anchor(other.id, other.rule), ` ${other.message}`);
  return [
    section("What happened", element("ol", "steps", ...finding.proof.map(proofStep))),
    finding.rederive && section("Re-derive", element("p", "", ...prose(finding.rederive))),
    section("Fix", element("p", "", ...prose(finding.fix))),
    kin.length > 0 && section("From the same cause", element("ul", "kin", ...kin.slice(0, 5).map(kinLink))),
    section(
      "The rule",
      element("p", "", ...prose(about.get(finding.rule))),
      element("code", "", `specaudit explain ${finding.rule}`),
    ),
  ];
}

function runWords() {
  return [
    section("What was checked", table(Object.entries(content.counts))),
    content.calls.length > 0 && section("Calls", table(content.calls)),
    content.remarks.length > 0 && section("Bear in mind", ...content.remarks.map((text) => element("p", "", text))),
  ];
}

function rulesTable() {
  const row = (rule) => {
    const first = content.findings.find((finding) => finding.rule === rule.name);
    return [first ? anchor(first.id, rule.name) : rule.name, rule.found, element("span", "", ...prose(rule.about))];
  };
  return element("div", "rules", table(content.rules.map(row)));
}

function headline(item) {
  if (item?.rule) {
    const where = item.unit ? `${item.place}, unit ${item.unit}` : item.place;
    return [
      element("p", "title", kindBadge(item), anchor(item.id, item.rule), element("span", "quiet", where)),
      element("h1", "", item.message),
    ];
  }
  const drawn = item ?? content.units[0];
  const subtitle = drawn && element("p", "quiet", `${item ? "" : `The first unit is ${drawn.name}, at `}${drawn.place}`);
  return [element("h1", "", item ? item.name : byId("sentence").textContent), subtitle];
}

function omissions(scene) {
  const parts = [
    scene.hiddenBranches && counted(scene.hiddenBranches, "more branch", "more branches"),
    scene.hiddenLines && counted(scene.hiddenLines, "more line"),
  ].filter(Boolean);
  return parts.length ? `Not drawn: ${parts.join(" and ")}. \`specaudit trace --unit\` has them.` : "";
}

function show() {
  const wanted = location.hash.slice(1);
  current = items.find((item) => item.id === wanted) ?? (wanted === "overview" ? null : content.findings[0]) ?? null;
  for (const [item, link] of [...links, [null, byId("to-overview")]]) {
    link.ariaCurrent = item === current ? "true" : null;
  }
  links.get(current)?.scrollIntoView({ block: "nearest" });
  byId("headline").replaceChildren(...headline(current).filter(Boolean));
  byId("words").replaceChildren(...(current?.rule ? findingWords(current) : runWords()).filter(Boolean));

  const frame = byId("picture");
  const scene = (current ?? content.units[0])?.scene;
  byId("legend").hidden = !scene;
  byId("omitted").replaceChildren(...prose(scene ? omissions(scene) : ""));
  reconnect = scene ? drawScene(frame, scene, current?.proof ?? []) : () => {};
  if (!scene) frame.replaceChildren(rulesTable());
  frameTheProof(frame);
}

// The whole proof if it fits, and else the fault.
function frameTheProof(frame) {
  frame.scrollTo(0, 0);
  const fault = frame.querySelector(".card.fault");
  if (!fault) return;
  const boxes = [...frame.querySelectorAll(".card.proof")].map(boxOf);
  const offset = (from, to, centre, room, margin) => {
    const low = Math.min(...boxes.map((box) => box[from]));
    const high = Math.max(...boxes.map((box) => box[to]));
    if (high <= room) return 0;
    return (high - low <= room - margin ? (low + high) / 2 : boxOf(fault)[centre]) - (room + margin) / 2;
  };
  const heads = frame.querySelector(".head").offsetHeight + 16;
  frame.scrollTo(offset("left", "right", "x", frame.clientWidth, 0), offset("top", "bottom", "y", frame.clientHeight, heads));
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const choice = byId("rule").value;
  for (const [item, link] of links) {
    const text = [link.textContent, item.unit, ...(item.proof ?? []).map((step) => step.detail)].join(" ").toLowerCase();
    const fits = words.every((word) => text.includes(word)) && [item.kind, item.rule, ""].includes(choice);
    link.parentNode.hidden = !fits;
  }
  const noun = content.findings.length ? "finding" : "unit";
  const matching = listed().length < items.length ? `${listed().length} shown. ` : "";
  byId("tally").replaceChildren(matching, ...prose(content.leftOut ?? `${counted(items.length, noun)} in all.`));
}

function listed() {
  return items.filter((item) => !links.get(item).parentNode.hidden);
}

function move(by) {
  const visible = listed();
  const next = visible[Math.max(0, Math.min(visible.length - 1, visible.indexOf(current) + by))];
  if (!next) return;
  history.replaceState(null, "", `#${next.id}`);
  show();
  links.get(next).focus();
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const typing = event.target.matches("input, select");
  const actions = typing
    ? { Escape: () => event.target.blur(), Enter: () => move(0) }
    : { j: () => move(1), k: () => move(-1), t: switchTheme, "/": () => byId("search").focus() };
  if (event.target.closest("nav") && !event.target.matches("select")) {
    Object.assign(actions, { ArrowDown: () => move(1), ArrowUp: () => move(-1) });
  }
  if (actions[event.key]) {
    event.preventDefault();
    actions[event.key]();
  }
}

function start() {
  byId("source").textContent = content.source;
  document.title += `, ${content.source}`;
  byId("errors").hidden = content.errors.length === 0;
  byId("errors").append(
    element("b", "", "This audit is incomplete:"),
    ...content.errors.map((error) => element("p", "", error)),
  );
  byId("list").append(...[...links.values()].map((link) => element("li", "", link)));
  byId("rule").hidden = content.findings.length === 0;
  byId("rule").append(
    new Option("All rules", ""),
    new Option("Harms only", "harm"),
    new Option("Hazards only", "hazard"),
    ...content.rules.map((rule) => new Option(`${rule.name} (${rule.found.toLocaleString("en")})`, rule.name)),
  );
  byId("filters").oninput = filter;
  byId("theme").onclick = switchTheme;
  addEventListener("keydown", onKey);
  addEventListener("hashchange", show);
  new ResizeObserver(() => reconnect()).observe(byId("picture"));
  filter();
  show();
}

start();
