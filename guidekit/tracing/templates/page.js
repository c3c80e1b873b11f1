"use strict";

const byId = (id) => document.getElementById(id);
const trace = JSON.parse(byId("trace").textContent);
const TITLES = {
  without: "Without the condition",
  context: "With the context only",
  with: trace.has_condition ? "With the condition" : "Unguided",
};
const ORDER = ["without", "context", "with", undefined];
const PLAY_SECONDS = 6;
const LEAST_PUSH = 0.005;
const TEXTS_IN_SIGHT = 4; // the page opens on a token of one of these

// Strings become text nodes, so nothing in a trace is ever read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// The data.

function unpackToken([text, name, kind, push, insteadOf, predictedAt, branches]) {
  return { text, name, kind, push, insteadOf, predictedAt, branches };
}

for (const text of trace.texts) {
  for (const { frames } of text.attempts) {
    frames.forEach((frame, number) => {
      frame.tokens = frame.tokens.map((packed, place) =>
        packed ? unpackToken(packed) : frames[number - 1].tokens[place]);
    });
  }
  text.attempt = text.attempts.findLast((attempt) => attempt.chosen) ?? text.attempts.at(-1);
}

const finalTokens = trace.texts.flatMap((text) =>
  text.attempt.frames.at(-1).tokens.map((token, place) => ({ ...token, text, place })));
const hardest = finalTokens
  .filter((token) => trace.texts.indexOf(token.text) < TEXTS_IN_SIGHT)
  .reduce((best, token) => (token.push > best.push ? token : best));
// One outlier should not bleach the rest, nor a weak method look strong.
const sizes = finalTokens.map((token) => Math.abs(token.push)).sort((a, b) => a - b);
const fullColour = Math.max(1, Math.ceil(sizes[Math.floor(0.95 * (sizes.length - 1))]));

// What is selected. The slider runs over the frames of the selected text.
const view = { text: hardest.text, place: hardest.place, frame: 0, timer: null };
const selectedFrames = () => view.text.attempt.frames;
const progress = (attempt, frame) => (frame.step + 1) / attempt.steps;

// Texts may differ in their steps, so the others are shown as far along as the selected one.
function frameOf(attempt) {
  const wanted = progress(view.text.attempt, selectedFrames()[view.frame]);
  return Math.max(0, attempt.frames.findLastIndex((frame) => progress(attempt, frame) <= wanted));
}

// The first frame from which the selected place keeps its final token.
function decisiveFrame() {
  const frames = selectedFrames();
  const last = frames.at(-1).tokens[view.place];
  const lastOther = frames.findLastIndex((frame) => frame.tokens[view.place].name !== last.name);
  return lastOther + 1;
}

function select(text, attempt, place) {
  const frame = frameOf(attempt);
  text.attempt = attempt;
  Object.assign(view, { text, frame, place: Math.min(place, attempt.frames[0].tokens.length - 1) });
  draw();
}

function goTo(frame) {
  view.frame = frame;
  draw();
}

// The slider and the schedule.

function drawControls() {
  const frames = selectedFrames();
  const frame = frames[view.frame];
  const weights = frames.map((each) => each.weight);
  const [low, high] = [Math.min(0, ...weights), Math.max(1, ...weights)];
  const x = (number) => (100 * number) / Math.max(1, frames.length - 1);
  const y = (weight) => (100 * (high - weight)) / (high - low);
  const points = weights.map((weight, number) => `L${x(number)},${y(weight)}`);
  byId("weights").setAttribute("d", `M0,${y(0)}${points.join("")}V${y(0)}Z`);
  byId("cursor").setAttribute("x1", x(view.frame));
  byId("cursor").setAttribute("x2", x(view.frame));

  byId("slider").max = frames.length - 1;
  byId("slider").value = view.frame;
  byId("step").textContent = `Step ${frame.step + 1} of ${view.text.attempt.steps}`;
  byId("weight").textContent = `schedule's weight ${frame.weight.toFixed(2)}`;
  byId("slider").ariaValueText = byId("step").textContent;
}

function pause() {
  clearInterval(view.timer);
  view.timer = null;
  byId("play").textContent = "Play";
}

function play() {
  const atEnd = () => view.frame === selectedFrames().length - 1;
  if (atEnd()) goTo(0);
  const interval = Math.min(500, (1000 * PLAY_SECONDS) / selectedFrames().length);
  view.timer = setInterval(() => (atEnd() ? pause() : goTo(view.frame + 1)), interval);
  byId("play").textContent = "Pause";
}

// The texts.

const signed = (push) => (push < 0 ? "−" : "+") + Math.abs(push).toFixed(2);

function colour(push) {
  const strength = 0.85 * Math.min(1, Math.abs(push) / fullColour);
  return `rgb(var(${push < 0 ? "--against" : "--toward"}) / ${strength})`;
}

function attemptMenu(text) {
  const menu = element("select", "");
  menu.ariaLabel = "Attempt";
  for (const attempt of text.attempts) {
    const title = `attempt ${attempt.number + 1}${attempt.chosen ? ", chosen" : ""}`;
    menu.add(new Option(title, "", false, attempt === text.attempt));
  }
  menu.onchange = () => select(text, text.attempts[menu.selectedIndex], 0);
  return menu;
}

function addText(text) {
  const noneChosen = !text.attempts.some((attempt) => attempt.chosen);
  const facts = [
    `#${text.index}`,
    text.target,
    text.context && `context: ${text.context}`,
    text.source && `source: ${text.source}`,
    text.final !== null && noneChosen && `result: ${text.final}`,
    !text.attempts.at(-1).finished && "interrupted",
  ];
  const about = element("div", "about", facts.filter(Boolean).join(" · "));
  if (text.attempts.length > 1) about.append(attemptMenu(text));
  text.line = element("div", "tokens");
  text.box = element("div", "text", about, text.line);

  // The line takes the focus, and not each token, so the arrow keys move along it.
  text.line.tabIndex = 0;
  text.line.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) select(text, text.attempt, text === view.text ? Math.max(0, view.place + move) : 0);
  };
  byId("texts").append(text.box);
}

function drawText(text) {
  const { tokens } = text.attempt.frames[frameOf(text.attempt)];
  text.box.classList.toggle("selected", text === view.text);
  text.line.replaceChildren();
  tokens.forEach((token, place) => {
    const span = element("span", `token ${token.kind}`, token.text.trimStart());
    span.classList.toggle("selected", text === view.text && place === view.place);
    span.classList.toggle("swapped", token.insteadOf !== null);
    if (token.kind !== "mask") span.style.background = colour(token.push);
    span.title = `push ${signed(token.push)}`;
    span.onpointerdown = () => select(text, text.attempt, place);
    text.line.append(token.text.startsWith(" ") ? " " : "", span);
  });
}

// The selected token.

function tokenName(name) {
  const [, spaces, rest] = name.match(/^( *)(.*)$/s);
  return element("span", "", element("span", "space", "·".repeat(spaces.length)), rest);
}

function choiceRow(name, probability, isShown) {
  const percent = probability < 0.001 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
  const figure = element("span", "", probability === null ? "" : percent);
  const row = element("div", isShown ? "choice shown" : "choice", tokenName(name), figure);
  row.style.setProperty("--share", `${100 * probability}%`);
  return row;
}

function branchColumn([branch, own, choices], token) {
  const title = branch === "guided" ? "After guidance" : TITLES[roleOf(branch)];
  const heading = title ? [title] : ["Branch ", branch];
  const rows = choices.map(([name, chance]) => choiceRow(name, chance, name === token.name));
  const isListed = choices.some(([name]) => name === token.name);
  if (own !== null && !isListed) rows.push(choiceRow(token.name, own, true));
  if (choices[0][1] === null) rows.push(element("small", "", "nearest tokens"));
  const column = element("div", "", element("h3", "", ...heading), ...rows);
  column.title = branch;
  return column;
}

// With no condition, every branch is the same.
const roleOf = (branch) => trace.roles[branch] && (trace.has_condition ? trace.roles[branch] : "with");

function whatIsMissing(token) {
  const names = token.branches.map(([branch]) => branch).filter((branch) => branch !== "guided");
  const roles = names.map(roleOf);
  if (!trace.has_condition) return "This run has no condition: no label, and no context.";
  const missing = ["with", "without"].filter((role) => !roles.includes(role)).join(" or ");
  if (!missing) return "";
  if (roles.includes(undefined)) return `No branch of this step is named as the one ${missing} the condition.`;
  return `This step made no prediction ${missing} the condition, and a trace adds no pass.`;
}

function summary(token) {
  if (token.kind === "given") return "It was given, so nothing was chosen here.";
  if (token.kind === "mask") return "It is still masked.";
  const pushed = `Guidance has pushed it by ${signed(token.push)} nats.`;
  const isPushed = Math.abs(token.push) >= LEAST_PUSH;
  if (token.insteadOf === null) return isPushed ? pushed : "Guidance has not pushed it.";
  return `A method wrote it in place of “${token.insteadOf.trim()}”. ${isPushed ? pushed : ""}`;
}

function choicesOf(token) {
  if (token.kind === "given") return [];
  if (token.predictedAt === null) return [element("p", "note", "No prediction is at hand for this place.")];
  const rank = ([branch]) => (branch === "guided" ? ORDER.length : ORDER.indexOf(roleOf(branch)));
  const isRepeat = ([branch]) => !trace.has_condition && trace.roles[branch] === "without";
  const branches = token.branches.filter((branch) => !isRepeat(branch)).sort((a, b) => rank(a) - rank(b));
  return [
    element("div", "branches", ...branches.map((branch) => branchColumn(branch, token))),
    element("p", "note", `The choices of step ${token.predictedAt + 1}. ${whatIsMissing(token)}`),
  ];
}

function drawDetails() {
  const frame = selectedFrames()[view.frame];
  const token = frame.tokens[view.place];
  const slot = trace.slots > 1 ? `, in row ${frame.slot + 1}` : "";
  const where = element("small", "", ` token ${view.place + 1} of text #${view.text.index}${slot}`);
  const parts = [element("h2", "", tokenName(token.name), where), element("p", "", summary(token))];
  parts.push(...choicesOf(token));

  const decisive = decisiveFrame();
  if (token.kind !== "given" && decisive !== view.frame) {
    const step = selectedFrames()[decisive].step + 1;
    const jump = element("button", "", `Go to step ${step}, where this place was settled`);
    jump.onclick = () => goTo(decisive);
    parts.push(jump);
  }
  byId("details").replaceChildren(...parts);
}

function draw() {
  drawControls();
  trace.texts.forEach(drawText);
  drawDetails();
}

byId("setup").textContent = trace.setup.join(" · ");
byId("against").textContent = `−${fullColour} against`;
byId("toward").textContent = `+${fullColour} for`;
byId("swapped").hidden = !finalTokens.some((token) => token.insteadOf !== null);
byId("slider").oninput = (event) => {
  pause();
  goTo(Number(event.target.value));
};
byId("play").onclick = () => (view.timer ? pause() : play());
trace.texts.forEach(addText);
goTo(selectedFrames().length - 1);
