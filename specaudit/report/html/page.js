// The list, the words beside the picture, and the keys. The address says what is shown.

const byId = (id) => document.getElementById(id);
const content = JSON.parse(byId("content").textContent);
const items = [...content.findings, ...content.units];
const rules = content.families.flatMap((family) => family.rules);
const links = new Map(items.map((item) => [item, linkTo(item)]));
let current = null;
let drawnWidth = null;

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
  return anchor(item.id, title, element("span", "message", messageOf(item)), place);
}

function messageOf(finding) {
  return finding.times > 1 ? `${finding.message} (${counted(finding.times, "time")})` : finding.message;
}

function paragraph(text, className = "") {
  return element("p", className, ...prose(text));
}

function section(heading, ...children) {
  return element("section", "", element("h2", "", heading), ...children);
}

function table(rows) {
  return element("table", "", ...rows.map((row) => element("tr", "", ...row.map((cell) => element("td", "", cell)))));
}

function cardAt(position) {
  return byId("picture").querySelector(`[data-position="${position}"]`);
}

function proofStep(step, index) {
  const atFault = step.position === current.scene.fault;
  const button = element(
    "button",
    "",
    element("span", "role", stepBadge(atFault, index + 1), element("b", "", step.role)),
    element("code", "", `${step.actor} ${step.type} ${step.detail}`),
    element("small", "", step.place, step.at && `, at ${step.at}`, step.origin && `, in ${step.origin}`),
  );
  const light = (on) => () => cardAt(step.position).classList.toggle("lit", on);
  button.onfocus = button.onmouseenter = light(true);
  button.onblur = button.onmouseleave = light(false);
  button.onclick = () => cardAt(step.position).scrollIntoView({ block: "center", inline: "nearest" });
  return element("li", atFault ? "fault" : "", button);
}

function owedWords(owed, nothing) {
  const entry = ({ task, why, caution, place }) =>
    element(
      "li",
      "",
      element("b", "", task),
      element("p", "", why),
      caution && element("p", "caution", caution),
      element("small", "", place),
    );
  return section(
    "Still owed",
    element("ul", "owed", ...owed.entries.map(entry)),
    !(owed.entries.length || owed.more) && paragraph(nothing),
    owed.more && paragraph("`specaudit plan` has the whole list."),
  );
}

function findingWords(finding) {
  const siblings = content.findings.filter((other) => other !== finding && other.block === finding.block);
  const siblingLink = (other) => element("li", "", anchor(other.id, other.rule), ` ${messageOf(other)}`);
  return [
    section("What happened", element("ol", "steps", ...finding.proof.map(proofStep))),
    section("Fix", paragraph(finding.fix)),
    finding.replay && section("Replay", element("code", "", finding.replay)),
    owedWords(finding.owed, "`specaudit plan` has no repair for these lines."),
    finding.rederive && section("Re-derive", paragraph(finding.rederive), ...finding.chains.map((text) => paragraph(text, "chain"))),
    siblings.length > 0 && section("From the same cause", element("ul", "siblings", ...siblings.slice(0, 5).map(siblingLink))),
    section(
      "The rule",
      paragraph(rules.find((rule) => rule.name === finding.rule).about),
      element("code", "", `specaudit explain ${finding.rule}`),
    ),
  ];
}

function runWords() {
  return [
    section("What was checked", ...content.checked.map((text) => paragraph(text))),
    section(
      "What was not seen",
      ...content.remarks.map((text) => paragraph(text)),
      paragraph("The rules see only what was recorded. A call, read or write with no line is not checked."),
    ),
    owedWords(content.owed, "`specaudit plan` lists no repair."),
  ];
}

function rulesTable() {
  const row = (rule) => {
    const first = content.findings.find((finding) => finding.rule === rule.name);
    const counts = [rule.found && `found ${rule.found.toLocaleString("en")}`, rule.hidden && `${rule.hidden.toLocaleString("en")} hidden`];
    const result = counts.filter(Boolean).join(", ") || (rule.ran ? "found nothing" : "did not run");
    const style = rule.found ? "found" : rule.hidden || !rule.ran ? "caution" : "";
    return [first ? anchor(first.id, rule.name) : rule.name, element("span", style, result), paragraph(rule.about)];
  };
  const family = ({ name, invariant, rules }) => section(name, paragraph(`The invariant: ${invariant}.`, "quiet"), table(rules.map(row)));
  const tried = content.trials.length > 0 && element("div", "trials", section("What was tried", table(content.trials)));
  return element("div", "", tried, element("div", "rules", ...content.families.map(family)));
}

function headline(item) {
  if (!item) return [element("h1", "", byId("sentence").textContent)];
  if (!item.rule) return [element("h1", "", item.name), element("p", "quiet", item.place)];
  const where = item.unit ? `${item.place}, unit ${item.unit}` : item.place;
  return [
    element("p", "title", kindBadge(item), anchor(item.id, item.rule), element("span", "quiet", where)),
    element("h1", "", messageOf(item)),
  ];
}

function notFound(wanted) {
  const near = startingWith(wanted).map((item) => element("li", "", anchor(item.id, item.place), ` ${item.message ?? item.name}`));
  return [
    element("h1", "", near.length ? `#${wanted} does not say which file it means` : `#${wanted} is not in this page`),
    near.length ? element("ul", "siblings", ...near.slice(0, 10)) : paragraph(`It may have been fixed, hidden or left out. ${content.tally}`),
  ];
}

function startingWith(wanted) {
  return items.filter((item) => item.id.startsWith(`${wanted}-`));
}

// Undefined where the address names something that is not here, and null for the overview.
function itemAt(wanted) {
  if (!wanted) return content.findings[0] ?? null;
  if (wanted === "overview") return null;
  // A rule and a line alone, as in #aborted-read-4, are enough where there is one file.
  const near = content.oneFile ? startingWith(wanted) : [];
  return items.find((item) => item.id === wanted) ?? (near.length === 1 ? near[0] : undefined);
}

function omissions(scene) {
  const parts = scene.hiddenLines.map(([name, lines]) => `${counted(lines, "more line")} of ${name}`);
  if (scene.hiddenBranches) parts.unshift(counted(scene.hiddenBranches, "more branch", "more branches"));
  return parts.length ? `Not drawn: ${parts.join(", ")}. \`specaudit trace\` has them.` : "";
}

function show() {
  const wanted = location.hash.slice(1);
  current = itemAt(wanted);
  for (const [item, link] of [...links, [null, byId("to-overview")]]) {
    link.ariaCurrent = item === current ? "true" : null;
  }
  byId("headline").replaceChildren(...(current === undefined ? notFound(wanted) : headline(current)));
  byId("words").replaceChildren(...(current?.rule ? findingWords(current) : runWords()).filter(Boolean));
  byId("omitted").replaceChildren(...prose(current ? omissions(current.scene) : ""));
  document.body.classList.toggle("overview", !current);
  draw();
  links.get(current)?.scrollIntoView({ block: "nearest" });
  for (const pane of [window, document.querySelector("main"), byId("words")]) pane.scrollTo(0, 0);
}

function draw() {
  const frame = byId("picture");
  if (current) drawScene(frame, current.scene, current.proof ?? []);
  else frame.replaceChildren(rulesTable());
  drawnWidth = frame.offsetWidth;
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
  const heads = (frame.querySelector(".head")?.offsetHeight ?? 0) + 16;
  frame.scrollTo(offset("left", "right", "x", frame.clientWidth, 0), offset("top", "bottom", "y", frame.clientHeight, heads));
}

// Every text that the item shows: in the list, on its cards and beside them.
function textOf(value) {
  if (typeof value === "string") return value;
  return value && typeof value === "object" ? Object.values(value).map(textOf).join(" ") : "";
}

function filter() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const choice = byId("rule").value;
  for (const [item, link] of links) {
    const has = (word) => (item.text ??= `${link.textContent} ${textOf(item)}`.toLowerCase()).includes(word);
    link.parentNode.hidden = !(words.every(has) && [item.kind, item.rule, ""].includes(choice));
  }
  const matching = listed().length < items.length ? `${listed().length} shown. ` : "";
  byId("tally").replaceChildren(matching, ...prose(content.tally));
}

function listed() {
  return items.filter((item) => !links.get(item).parentNode.hidden);
}

function move(by) {
  const visible = listed();
  const next = visible[Math.max(0, Math.min(visible.length - 1, visible.indexOf(current) + by))];
  if (!next) return;
  if (next !== current) history.pushState(null, "", `#${next.id}`);
  show();
  links.get(next).focus({ preventScroll: true });
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const typing = event.target.matches("input");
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
    ...rules.filter((rule) => rule.found).map((rule) => new Option(`${rule.name} (${rule.found.toLocaleString("en")})`, rule.name)),
  );
  byId("filters").oninput = filter;
  byId("theme").onclick = switchTheme;
  byId("to-list").onclick = () => document.querySelector("nav").scrollIntoView();
  // A link to what is already shown changes no address, and on a phone must still lead back up.
  byId("list").onclick = () => scrollTo(0, 0);
  history.scrollRestoration = "manual";
  addEventListener("keydown", onKey);
  addEventListener("hashchange", show);
  new ResizeObserver(() => byId("picture").offsetWidth === drawnWidth || draw()).observe(byId("picture"));
  filter();
  show();
}

start();
