// The explorer. RUNS holds one row for each recorded posterior, and the bounds are computed here.
"use strict";

const CHOICES = ["dataset", "measure", "prior_ratio", "beta", "alpha"];
const PARTS = ["bound", "error", "margin", "complexity", "test"];
const element = (id) => document.getElementById(id);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function kl(q, p) {
  const term = (a, b) => (a ? a * Math.log(a / b) : 0);
  return term(q, p) + term(1 - q, 1 - p);
}

function klInverse(risk, budget) {
  if (budget <= 0) return risk;
  let [low, high] = [risk, 1];
  for (let step = 0; step < 50; step++) {
    const middle = (low + high) / 2;
    if (kl(risk, middle) > budget) high = middle;
    else low = middle;
  }
  return high;
}

// The means over the seeds of Corollary 4's or 5's bound, and of its parts.
function summary(runs, delta) {
  const budget = (run, c) => (c + Math.log((8 * Math.sqrt(run.m)) / delta ** 2)) / run.m;
  const bounds = runs.map((run) => klInverse(run.error, budget(run, run.complexity)));
  const free = runs.map((run) => klInverse(run.error, budget(run, 0)));
  const error = mean(runs.map((run) => run.error));
  return {
    bound: mean(bounds),
    error,
    margin: mean(free) - error,
    complexity: mean(bounds) - mean(free),
    test: mean(runs.map((run) => run.test)),
    negative: runs.filter((run) => budget(run, run.complexity) < 0).length,
  };
}

function label(name, value) {
  if (name === "alpha") return Math.round(value).toLocaleString("en");
  if (name === "prior_ratio") return value ? "learned (Corollary 5)" : "uniform (Corollary 4)";
  return value === null ? "none" : String(value);
}

let lastBeta = ""; // the plain risk has none, and a reader may come back from it

// Each menu offers only what the menus before it leave. Returns the runs at every α.
function narrow(wanted) {
  let runs = RUNS;
  for (const name of CHOICES) {
    const menu = element(name);
    const values = [...new Set(runs.map((run) => run[name]))];
    if (typeof values[0] === "number") values.sort((a, b) => a - b);
    const [kept, place] = [wanted.get(name), menu.selectedIndex];
    if (name === "beta" && menu.value !== "null") lastBeta = menu.value;
    menu.replaceChildren(...values.map((value) => new Option(label(name, value), value)));
    if (values.some((value) => String(value) === kept)) menu.value = kept;
    else if (name === "beta" && values.map(String).includes(lastBeta)) menu.value = lastBeta;
    else if (name === "alpha" && place >= 0) menu.selectedIndex = place; // m changes with the prior
    else if (name === "alpha" || name === "beta") menu.selectedIndex = values.length - 1;
    if (name !== "alpha") runs = runs.filter((run) => String(run[name]) === menu.value);
  }
  return runs;
}

// The address holds every choice, so that a reload, Back and a shared link all show the same.
function remember() {
  const choices = [...CHOICES, "delta"].map((name) => [name, element(name).value]);
  history.replaceState(null, "", `?${new URLSearchParams(choices)}${location.hash}`);
}

function restore() {
  element("delta").value = new URLSearchParams(location.search).get("delta") ?? "0.05";
  update();
}

function update() {
  const runs = narrow(new URLSearchParams(location.search));
  const delta = Number(element("delta").value);
  if (!(delta > 0 && delta <= 1)) {
    element("note").textContent = "δ must be above 0, and at most 1.";
    for (const part of PARTS) element(`value-${part}`).textContent = "–";
    Plotly.purge("chart");
    return;
  }
  const alphas = [...new Set(runs.map((run) => run.alpha))].sort((a, b) => a - b);
  const points = alphas.map((alpha) => summary(runs.filter((run) => run.alpha === alpha), delta));
  const place = alphas.indexOf(Number(element("alpha").value));
  for (const part of PARTS) element(`value-${part}`).textContent = points[place][part].toFixed(4);
  const seeds = runs.filter((run) => run.alpha === alphas[place]).length;
  element("note").textContent =
    `The mean of ${seeds} seed${seeds === 1 ? "" : "s"}, ` +
    `of which ${points[place].negative} had a negative kl budget.`;

  const ink = getComputedStyle(element("chart")).color;
  const axis = { fixedrange: true, gridcolor: "#8884", zeroline: false }; // so that a swipe scrolls the page
  const area = (part, name, color) => ({
    x: alphas, y: points.map((point) => point[part]), name, stackgroup: "parts", line: { color },
  });
  const traces = [
    area("error", "training error", "#0072B2"),
    area("margin", "sampling margin", "#009E73"),
    area("complexity", "complexity", "#E69F00"),
    { x: alphas, y: points.map((p) => p.test), name: "test risk", line: { color: ink, dash: "dash" } },
    { x: [alphas[place]], y: [points[place].bound], name: "chosen bound", mode: "markers", marker: { size: 12, color: "#D55E00" } },
  ];
  const layout = {
    xaxis: { ...axis, type: "log", title: { text: "α" }, dtick: 1 },
    yaxis: { ...axis, range: [0, 1.03], title: { text: "risk" } },
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    font: { color: ink },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    dragmode: false,
    margin: { l: 50, r: 10, t: 10, b: 45 },
  };
  Plotly.react("chart", traces, layout, { responsive: true, displayModeBar: false });
}

element("controls").addEventListener("input", () => {
  remember();
  update();
  remember(); // a later menu may have lost its choice
});
// After Back, a browser may put old values into the menus once the page has been drawn.
addEventListener("pageshow", () => setTimeout(restore));
new MutationObserver(update).observe(document.body, { attributeFilter: ["data-theme"] });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", update);
restore();
