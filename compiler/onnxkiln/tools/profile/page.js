"use strict";
const byId = (id) => document.getElementById(id);
const { title, headline, peak, kernels } = JSON.parse(byId("data").textContent);
const byStep = new Map(kernels.map((kernel) => [kernel.index, kernel]));
const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const slowest = largest(kernels.map((kernel) => kernel.seconds));

// Every element is made here, and text only ever enters through textContent.
function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const digits = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const operators = (kernel) => [...new Set(kernel.op_types)].join(" + ") || kernel.name;
const gflops = (kernel) => kernel.flops / kernel.seconds / 1e9;
const gigabytes = (kernel) => kernel.bytes / kernel.seconds / 1e9;
const clipped = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);

function duration(seconds) {
  if (seconds >= 1) return `${digits(seconds)} s`;
  return seconds >= 1e-3 ? `${digits(seconds * 1e3)} ms` : `${digits(seconds * 1e6)} µs`;
}

function heat(kernel) {
  const level = Math.sqrt(kernel.seconds / slowest);
  return `hsl(${45 - 40 * level} 95% ${94 - 32 * level}%)`;
}

function mark(parent, tag, kernel, attributes) {
  const element = add(parent, tag, { "data-step": kernel.index, ...attributes });
  add(element, "title", {}, `${operators(kernel)}: ${duration(kernel.seconds)}`);
  return element;
}

function drawTimeline() {
  let x = 0;
  for (const kernel of kernels) {
    const box = { x, width: kernel.share, height: 1, fill: heat(kernel) };
    mark(byId("timeline"), "rect", kernel, box);
    x += kernel.share;
  }
}

function drawGraph() {
  const [width, height, across, down, margin] = [168, 36, 180, 54, 56];
  const corner = ({ place: [row, column] }) => [margin + column * across, 12 + row * down];
  const graph = byId("graph");
  graph.setAttribute("width", largest([0, ...kernels.map((k) => corner(k)[0])]) + width + 12);
  graph.setAttribute("height", largest([0, ...kernels.map((k) => corner(k)[1])]) + height + 12);
  for (const kernel of kernels) {
    for (const source of kernel.after.map((step) => byStep.get(step)).filter(Boolean)) {
      const [[x0, y0], [x1, y1]] = [corner(source), corner(kernel)];
      const rows = Math.abs(kernel.place[0] - source.place[0]);
      // An edge that skips rows runs down the left side, further out the longer it is.
      const side = Math.min(x0, x1) - Math.min(margin - 4, 6 + 7 * Math.log2(rows + 1));
      const [from, to] = [y0 + height - 8, y1 + 8];
      const d =
        rows === 1
          ? `M${x0 + width / 2} ${y0 + height} C${x0 + width / 2} ${y1 - 6} ` +
            `${x1 + width / 2} ${y0 + height + 6} ${x1 + width / 2} ${y1}`
          : `M${x0} ${from} Q${side} ${from} ${side} ${from + 14} ` +
            `V${to - 14} Q${side} ${to} ${x1} ${to}`;
      add(graph, "path", { d, "data-from": source.index, "data-to": kernel.index });
    }
  }
  for (const kernel of kernels) {
    const node = mark(graph, "g", kernel, { transform: `translate(${corner(kernel)})` });
    const cost = `${kernel.index} · ${duration(kernel.seconds)} · ${percent(kernel.share)}`;
    add(node, "rect", { width, height, rx: 5, fill: heat(kernel) });
    add(node, "text", { x: 7, y: 15, class: "name" }, clipped(operators(kernel), 20));
    add(node, "text", { x: 7, y: 29 }, cost);
  }
}

// Maps values to pixels, over the whole powers of ten that hold them all.
function logAxis(values, start, end) {
  const logs = values.map(Math.log10);
  const low = Math.floor(-largest(logs.map((log) => -log)));
  const high = Math.floor(largest(logs)) + 1;
  const at = (value) => start + ((end - start) * (Math.log10(value) - low)) / (high - low);
  const ticks = Array.from({ length: high - low + 1 }, (_, power) => 10 ** (low + power));
  return { at, ticks, low: ticks[0], high: ticks.at(-1) };
}

function drawRoofline() {
  const [plot, left, right, top, bottom] = [byId("roofline"), 56, 420, 10, 212];
  const middle = { "text-anchor": "middle" };
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const working = kernels.filter((kernel) => kernel.flops > 0 && kernel.bytes > 0);
  if (!working.length) {
    add(plot, "text", { x: 220, y: 120, ...middle }, "No kernel does arithmetic.");
    return;
  }
  const [ridge, roof] = peak ? [[peak.flops / peak.bytes], [peak.flops / 1e9]] : [[], []];
  const x = logAxis([...working.map(intensity), ...ridge], left, right);
  const y = logAxis([...working.map(gflops), ...roof], bottom, top);
  for (const tick of x.ticks) {
    add(plot, "line", { x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom });
    add(plot, "text", { x: x.at(tick), y: bottom + 15, ...middle }, digits(tick));
  }
  for (const tick of y.ticks) {
    add(plot, "line", { x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) });
    add(plot, "text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, digits(tick));
  }
  add(plot, "text", { x: (left + right) / 2, y: bottom + 31, ...middle }, "Operations per byte");
  add(plot, "text", { transform: "translate(14 111) rotate(-90)", ...middle }, "GFLOPS");
  if (peak) {
    const limit = (value) => Math.min(peak.flops, value * peak.bytes) / 1e9;
    const corners = [Math.max(x.low, (y.low * 1e9) / peak.bytes), ...ridge, x.high];
    const points = corners.map((value) => [x.at(value), y.at(limit(value))]).join(" ");
    add(plot, "polyline", { points });
  }
  for (const kernel of working.sort((a, b) => b.seconds - a.seconds)) {
    const centre = { cx: x.at(intensity(kernel)), cy: y.at(gflops(kernel)) };
    const r = 2 + 6 * Math.sqrt(kernel.seconds / slowest);
    mark(plot, "circle", kernel, { ...centre, r, fill: heat(kernel) });
  }
}

// A title, the value to sort by, and how to show a number.
const COLUMNS = [
  ["Step", (kernel) => kernel.index, String],
  ["Time", (kernel) => kernel.seconds, duration],
  ["Share", (kernel) => kernel.share, percent],
  ["GFLOPS", gflops, digits],
  ["GB/s", gigabytes, digits],
  ...(peak ? [["Of peak", (kernel) => kernel.of_peak, percent]] : []),
  ["Operators", operators],
  ["Schedule", (kernel) => `${kernel.schedule} ${kernel.form}`.trim()],
  ["ONNX nodes", (kernel) => kernel.nodes.join(", ")],
];

function drawTable() {
  const { tHead, tBodies: [body] } = byId("kernels");
  const rows = new Map(kernels.map((k) => [k, add(body, "tr", { "data-step": k.index })]));
  for (const [name, key, show] of COLUMNS) {
    const style = show ? {} : { class: "text" };
    for (const [kernel, row] of rows) add(row, "td", style, (show ?? String)(key(kernel)));
    const header = add(tHead.rows[0], "th", style);
    add(header, "button", {}, name).onclick = () => {
      const before = header.getAttribute("aria-sort");
      const ascending = before ? before === "descending" : !show || name === "Step";
      for (const other of tHead.rows[0].cells) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
      const order = (a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (ascending ? 1 : -1);
      for (const kernel of [...kernels].sort(order)) body.append(rows.get(kernel));
    };
  }
  tHead.rows[0].cells[1].firstChild.click();
}

function select(step, clicked) {
  const kernel = byStep.get(step);
  for (const element of document.querySelectorAll(".selected")) element.classList.remove("selected");
  const related = `[data-step="${step}"], [data-from="${step}"], [data-to="${step}"]`;
  for (const element of document.querySelectorAll(related)) element.classList.add("selected");
  for (const element of document.querySelectorAll("g.selected, tr.selected")) {
    const pane = element.closest(".scroll");
    const [box, frame] = [element.getBoundingClientRect(), pane.getBoundingClientRect()];
    if (element === clicked) continue;
    pane.scrollTop += box.top - frame.top - frame.height / 2;
    if (element.tagName === "g") pane.scrollLeft += Math.max(0, box.right - frame.right + 24);
  }
  const details = byId("details");
  details.replaceChildren();
  add(add(details, "p"), "b", {}, `Step ${step}: ${operators(kernel)}`);
  const calls = kernel.calls > 1 ? ` in ${kernel.calls} calls` : "";
  add(details, "p", {}, `${duration(kernel.seconds)}${calls}, ${percent(kernel.share)} of the run`);
  add(details, "p", {}, `Schedule: ${kernel.schedule} ${kernel.form}`.trim());
  add(details, "p", {}, "ONNX nodes:");
  const list = add(details, "ul");
  for (const node of kernel.nodes) add(list, "li", {}, node);
}

document.title = byId("title").textContent = `Profile of ${title}`;
byId("headline").textContent = headline;
drawTimeline();
drawGraph();
drawRoofline();
drawTable();
if (kernels.length) select(kernels.find((kernel) => kernel.seconds === slowest).index);

document.onclick = ({ target }) => {
  const element = target.closest("[data-step]");
  if (element) select(Number(element.dataset.step), element);
};
byId("filter").oninput = ({ target }) => {
  for (const element of document.querySelectorAll("[data-step]")) {
    const { nodes, op_types, schedule, form } = byStep.get(Number(element.dataset.step));
    const text = [...nodes, ...op_types, schedule, form].join("\n").toLowerCase();
    element.classList.toggle("filtered", !text.includes(target.value.toLowerCase()));
  }
};
