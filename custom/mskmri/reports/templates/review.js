// The review page. It speaks to MONAI Label's own endpoints, and writes users' words only as text.
const $ = (id) => document.getElementById(id);
const viewer = new Viewer(document.querySelector(".viewer"));
const trail = []; // the exams opened before this one
const unblinded = new Set(); // the exams for which the model's answer has been shown
let saving = Promise.resolve();
let info, exams; // from the server
let current = null; // { id, series, shown, finding, isReady, opinion }

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const button = (isOn, onclick, ...children) => make("button", { ariaPressed: isOn, onclick: attempt(onclick) }, ...children);
const say = (text) => Object.assign($("message"), { textContent: text, hidden: !text });
const attempt = (action) => (event) => Promise.resolve(event).then(action).catch((error) => say(error.message));
const model = () => $("model").value;
const findings = () => Object.entries(info.bundles[model()].findings);
const isDone = (id) => findings().every(([name]) => name in exams[id].findings);

async function call(method, path, query = {}, body = undefined) {
  const headers = typeof body === "string" ? { "Content-Type": "application/json" } : {};
  const url = `${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`;
  const response = await fetch(url, { method, body, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).detail ?? `HTTP ${response.status}`);
  return response.headers.get("content-type").includes("json") ? response.json() : response.arrayBuffer();
}

function form(fields) {
  const data = new FormData();
  for (const [name, value] of Object.entries(fields)) data.append(name, value);
  return data;
}

// A NIfTI file of uint16 or float32, whose slices are in display order.
function readStack(buffer) {
  const header = new DataView(buffer);
  const [width, height, count] = [42, 44, 46].map((at) => header.getInt16(at, true));
  const values = new (header.getInt16(72, true) === 16 ? Uint16Array : Float32Array)(buffer, header.getFloat32(108, true));
  const slice = (i) => ({ width, height, values: values.subarray(i * width * height, (i + 1) * width * height) });
  return { count, slice, values };
}

// The worklist and the labels

async function loadWorklist() {
  exams = (await call("GET", ["datastore", ""], { output: "all" })).objects;
  drawWorklist();
}

function drawWorklist() {
  const ids = Object.keys(exams).sort(new Intl.Collator("en", { numeric: true }).compare);
  const wanted = $("search").value.toLowerCase();
  const summary = (id) => {
    const given = findings().filter(([name]) => name in exams[id].findings);
    if (findings().length > 1) return given.length ? `${given.length} of ${findings().length}` : "";
    return given.map(([name]) => String(exams[id].findings[name]) || "unsure").join();
  };
  const row = (id) => button(id === current?.id, () => openExam(id), make("span", {}, id), make("small", {}, summary(id)));
  $("count").textContent = `${ids.filter(isDone).length} of ${ids.length} exams labelled`;
  $("worklist").replaceChildren(...ids.filter((id) => `${id} ${summary(id)}`.toLowerCase().includes(wanted)).map(row));
  $("worklist").querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
}

function drawFindings() {
  const exam = exams[current.id];
  const section = ([name, classes], i) => {
    const choice = (value, key) =>
      button(exam.findings[name] === value, () => label(i, value), make("kbd", {}, key), ` ${value || "unsure"}`);
    const last = exam.labels.final?.info.history?.findLast((entry) => entry.finding === name);
    const by = last ? `${last.reader || "No name"}, ${new Date(last.time).toLocaleString()}` : "";
    const choices = make("div", {}, ...classes.map((value, k) => choice(value, k + 1)), choice("", "U"));
    return make("section", { ariaCurrent: i === current.finding }, make("b", {}, name), choices, make("small", {}, by));
  };
  $("findings").replaceChildren(...findings().map(section));
  $("findings").querySelector("[aria-current=true]").scrollIntoView({ block: "nearest" });
}

// Keys that come faster than labels are saved wait their turn, but only for the exam that was on the screen.
function labelInTurn(valueOf) {
  const exam = current;
  if (!exam.isReady) return null; // nobody labels an exam that they cannot see
  const turn = saving.then(() => exam === current && exam.isReady && label(exam.finding, valueOf(findings()[exam.finding][1])));
  saving = turn.catch(() => {});
  return turn;
}

async function label(finding, value) {
  const exam = current;
  const reader = $("reader").value.trim();
  if (!exam?.isReady || value === undefined) return;
  if (!reader) {
    $("reader").focus();
    throw new Error("Give your name first. It is stored with each label.");
  }
  const wasDone = isDone(exam.id);
  const saw_model = unblinded.has(exam.id) || Boolean(exams[exam.id].labels.final?.info.history?.some((entry) => entry.saw_model && entry.reader === reader));
  const content = JSON.stringify({ findings: { [findings()[finding][0]]: value }, reader, saw_model });
  await call("PUT", ["datastore", "label"], { image: exam.id }, form({ label: new File([content], "label.json") }));
  const stored = await call("GET", ["datastore", "label", "info"], { label: exam.id, tag: "final" });
  Object.assign(exams[exam.id], { findings: stored.findings, labels: { final: { info: stored } } });
  say("");
  drawWorklist();
  if (exam !== current) return;
  await chooseFinding(finding + 1);
  if (!wasDone && isDone(exam.id)) await nextExam();
}

async function chooseFinding(number) {
  current.finding = number % findings().length;
  drawFindings();
  await showHeat();
}

// Exams and series

async function nextExam() {
  if (current) current.isReady = false;
  const request = JSON.stringify({ path: false, seconds: 0.5 });
  const next = await call("POST", ["activelearning", "uncertainty"], {}, request).finally(() => {
    if (current) current.isReady = Boolean(viewer.stack);
  });
  const id = next.id ?? Object.keys(exams).find((other) => other !== current?.id && !isDone(other));
  if (id !== undefined) await openExam(id);
  else say("Every exam has a label. Choose one from the list to see it again.");
}

async function openExam(id, remember = true) {
  if (current && remember && current.id !== id) trail.push(current.id);
  if (!(id in exams)) await loadWorklist();
  const exam = (current = { id, series: [], finding: 0 });
  for (const part of ["series", "opinion"]) $(part).replaceChildren();
  $("exam").textContent = id;
  $("switches").hidden = true;
  say("");
  viewer.show(null);
  drawWorklist();
  drawFindings();
  const { series, ids } = await call("GET", ["datastore", "image", "info"], { image: `${id}|` });
  if (exam !== current) return;
  if (ids.length > 1) {
    await loadWorklist(); // an archived study has turned out to be of both sides
    if (!(id in exams)) return openExam(ids[0], false);
  }
  exam.series = series;
  const merit = (own) => (own.fault ? -1 : 2 * (own.plane === info.bundles[model()].plane) + own.is_fluid_sensitive);
  await showSeries(series.map(merit).indexOf(Math.max(...series.map(merit))));
}

async function showSeries(number) {
  const exam = current;
  const shown = (exam.shown = (number + exam.series.length) % exam.series.length);
  const series = exam.series[shown];
  $("series").replaceChildren(...exam.series.map((own, i) => button(i === shown, () => showSeries(i), own.name)));
  say(series.fault ? `This series cannot be shown: ${series.fault}.` : series.notes.join(". "));
  if (!series.fault && !series.stack) {
    const stack = readStack(await call("GET", ["datastore", "image"], { image: `${exam.id}|${shown}` }));
    series.stack = { ...series, ...stack, start: Math.floor(stack.count / 2) };
  }
  if (exam !== current || exam.shown !== shown) return;
  if (viewer.stack) viewer.stack.start = viewer.slider.valueAsNumber;
  $("exam").textContent = exam.id + (series.side && !exam.id.endsWith(")") ? ` (${series.side})` : "");
  await viewer.show(series.stack);
  exam.isReady ||= !series.fault;
  await showHeat();
}

// The model, which says nothing until it is asked

async function askModel() {
  const exam = current;
  if (!exam || $("ask").disabled) return;
  if (exam.opinion) {
    $("switches").querySelector("input").checked = $("opinion").hidden;
    $("opinion").hidden = !$("opinion").hidden;
    return viewer.draw();
  }
  $("opinion").hidden = false;
  $("switches").querySelector("input").checked = true;
  $("opinion").textContent = "Scoring…";
  const answer = await call("POST", ["infer", model()], { image: exam.id }).catch((error) => ({ message: error.message }));
  if (exam !== current) return;
  exam.opinion = answer.findings ?? (answer.predicted ? { [answer.finding]: answer } : null);
  if (exam.opinion) unblinded.add(exam.id);
  const line = ([name, { predicted, prediction, threshold }]) => {
    const scores = prediction.slice(1).map((row) => `${row.label} ${row.score.toFixed(2)}`);
    if (threshold !== null) scores.push(`threshold ${threshold.toFixed(2)}`);
    return make("p", {}, `${name}: `, make("b", {}, predicted), ` (${scores.join(", ")})`);
  };
  $("opinion").replaceChildren(...Object.entries(exam.opinion ?? {}).map(line), make("small", {}, answer.message));
  exam.scored = answer.series?.split(" | ") ?? [];
  if (answer.series === "" && exam.series.length === 1) exam.scored = [exam.series[0].name];
  const first = exam.series.findIndex((own) => exam.scored.includes(own.name));
  await (first < 0 || exam.scored.includes(exam.series[exam.shown].name) ? showHeat() : showSeries(first));
}

async function showHeat() {
  const exam = current;
  const [finding] = findings()[exam.finding];
  const series = exam.series[exam.shown];
  if (!exam.opinion || !series?.stack) return;
  series.stack.heat = null;
  $("switches").hidden = true;
  viewer.draw();
  if (!exam.scored.includes(series.name) || !exam.opinion[finding]) return;
  const params = { finding, as_displayed: true, result_extension: ".nii" };
  if (exam.scored.length > 1) params.heatmap_series = series.name;
  const query = { image: exam.id, output: "image" };
  series.heats ??= {};
  series.heats[finding] ??= await call("POST", ["infer", `${model()}_heatmap`], query, form({ params: JSON.stringify(params) }));
  const heat = readStack(series.heats[finding].slice());
  if (exam !== current || series !== exam.series[exam.shown] || finding !== findings()[exam.finding][0]) return;
  const peak = heat.values.reduce((a, b) => Math.max(a, b));
  viewer.slider.value = Math.floor((heat.count * heat.values.indexOf(peak)) / heat.values.length);
  heat.values.forEach((value, i) => { heat.values[i] = (255 * value) / (peak || 1); });
  Object.assign(series.stack, { heat: heat.slice, peak });
  $("switches").hidden = false;
  $("shown").textContent = `Evidence for ${finding}:`;
  await viewer.draw();
}

// Training

async function loadInfo() {
  info = await call("GET", ["info", ""]);
  if (!$("model").length) $("model").append(...Object.keys(info.bundles).map((name) => new Option(name, name)));
  $("models").hidden = $("model").length < 2;
  $("ask").disabled = !info.bundles[model()].can_score;
  $("epochs").value ||= info.trainers[model()].config.max_epochs;
  $("export").href = `labels.csv?${new URLSearchParams({ model: model() })}`;
}

async function followTraining() {
  const [task] = await Promise.all([call("GET", ["train", ""]), loadInfo()]);
  const stats = info.train_stats[task.request.model];
  const isRunning = ["SUBMITTED", "RUNNING"].includes(task.status);
  const wasRunning = !$("progress").hidden;
  const figure = stats.best_metric ? ` Validation AUC of the model in use: ${stats.best_metric.toFixed(3)}.` : "";
  $("train").textContent = isRunning ? "Stop" : "Train";
  Object.assign($("progress"), { hidden: !isRunning, max: stats.total_epochs ?? 1, value: stats.epoch ?? 0 });
  $("training").textContent = {
    DONE: `${stats.message ?? ""}${figure}`,
    STOPPED: "Stopped. Nothing was changed.",
    ERROR: task.details?.slice(task.details.findLastIndex((line) => line.startsWith("error"))).join(" "),
  }[task.status] ?? (stats.epoch ? `Epoch ${Math.ceil(stats.epoch)} of ${stats.total_epochs}` : "Reading the exams, or saving the model…");
  if (isRunning) setTimeout(attempt(followTraining), 1000);
  else if (wasRunning && stats.replaced) await call("POST", ["scoring", "uncertainty"], {}, "{}");
}

async function toggleTraining() {
  if (!$("progress").hidden) return call("DELETE", ["train", ""]);
  await call("POST", ["train", model()], {}, JSON.stringify({ max_epochs: $("epochs").value }));
  await followTraining();
}

// Keys and buttons

const back = () => trail.length && openExam(trail.pop(), false);
const KEYS = {
  arrowdown: () => viewer.step(1),
  arrowup: () => viewer.step(-1),
  arrowright: () => current.series.length && showSeries(current.shown + 1),
  arrowleft: () => current.series.length && showSeries(current.shown - 1),
  "+": () => viewer.magnify(1.25),
  "=": () => viewer.magnify(1.25),
  "-": () => viewer.magnify(0.8),
  r: () => viewer.reset(),
  f: () => chooseFinding(current.finding + 1),
  u: () => labelInTurn(() => ""),
  m: askModel,
  n: nextExam,
  b: back,
};
for (let key = 1; key <= 9; key++) KEYS[key] = () => labelInTurn((classes) => classes[key - 1]);

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.target.matches("input:not([type=range], [type=checkbox])")) {
    if (key === "enter") event.target.blur();
  } else if (current && key in KEYS && !(event.ctrlKey || event.metaKey || event.altKey)) {
    event.preventDefault();
    if (!event.repeat || !/^\w$/.test(key)) attempt(KEYS[key])(); // a key that is held must not label the next exam too
  }
});
viewer.stage.addEventListener("pointerdown", () => document.activeElement.blur());
$("reader").value = localStorage.reader ?? "";
$("reader").oninput = () => { localStorage.reader = $("reader").value; };
$("search").oninput = drawWorklist;
$("model").onchange = attempt(() => loadInfo().then(() => (current ? openExam(current.id) : drawWorklist())));
for (const [id, action] of Object.entries({ next: nextExam, back, ask: askModel, train: toggleTraining })) {
  $(id).onclick = attempt(action);
}
attempt(async () => {
  await loadInfo();
  await loadWorklist();
  followTraining().catch(() => {}); // there may never have been a run
  await nextExam();
})();
