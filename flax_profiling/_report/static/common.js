// What all charts share. Users' text reaches the page through textContent and the canvas only.
const data = JSON.parse(document.getElementById("data").textContent);
const plots = {};
const tip = document.getElementById("tip");
const FONT = "12px system-ui, sans-serif";

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const digits = (value, count = 4) => String(Number(value.toPrecision(count)));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });

function unitOf(seconds) {
  const units = [["d", 86400, 172800], ["h", 3600, 7200], ["min", 60, 120], ["s", 1, 1]];
  return units.find((unit) => seconds >= unit[2]) ?? ["ms", 0.001];
}

function duration(seconds) {
  const [name, size] = unitOf(seconds);
  return `${digits(seconds / size)} ${name}`;
}

function axis(options) {
  const rule = { stroke: () => colour("rule"), width: 1 };
  return { font: FONT, stroke: () => colour("muted"), grid: rule, ticks: { show: false }, ...options };
}

// Each line is its text, and the name of a colour to put before it.
function showTip(plot, lines) {
  if (!plot.over.matches(":hover")) return;
  tip.hidden = !lines.length;
  tip.replaceChildren(...lines.map(([text, swatch]) => {
    const line = document.createElement("div");
    if (swatch) line.appendChild(document.createElement("i")).style.background = colour(swatch);
    line.append(text);
    return line;
  }));
  const box = plot.over.getBoundingClientRect();
  const place = (at, size, room) => (at + size + 24 > room ? Math.max(0, at - size - 14) : at + 14);
  tip.style.left = tip.style.top = 0;
  tip.style.left = `${place(box.left + plot.cursor.left, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${place(box.top + plot.cursor.top, tip.offsetHeight, innerHeight)}px`;
}

// Draws in CSS pixels from the corner of the plot area, which is what valToPos gives.
function drawOn(plot, draw) {
  const { ctx, bbox } = plot;
  const ratio = uPlot.pxRatio;
  ctx.save();
  ctx.setTransform(ratio, 0, 0, ratio, bbox.left, bbox.top);
  ctx.font = FONT;
  draw(ctx, bbox.width / ratio, bbox.height / ratio);
  ctx.restore();
}

function mount(id, options, series) {
  const element = document.getElementById(id);
  plots[id]?.destroy();
  const plot = new uPlot({ width: element.clientWidth, legend: { show: false }, ...options }, series, element);
  plot.over.addEventListener("mouseleave", () => (tip.hidden = true));
  return (plots[id] = plot);
}

const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => {
  const plot = plots[target.id];
  if (plot && plot.width !== target.clientWidth) plot.setSize({ width: target.clientWidth, height: plot.height });
}));
document.querySelectorAll(".chart").forEach((element) => resizes.observe(element));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  Object.values(plots).forEach((plot) => plot.redraw(false));
});
