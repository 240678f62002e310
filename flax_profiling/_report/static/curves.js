// The metric and the step time, by step. They zoom together, and share the marks.
(() => {
  if (!data.stepTime.x.length) return;
  const ids = ["metric-chart", "step-time-chart"];
  const all = [data.stepTime, ...data.metrics].filter(({ x }) => x.length);
  const steps = all.flatMap(({ x }) => [x[0], x.at(-1)]).concat(data.marks.map(({ x }) => x));
  const whole = { min: Math.min(...steps), max: Math.max(...steps) };
  whole.max = Math.max(whole.max, whole.min + 1);
  let zoom = whole;

  function drawMarks(plot) {
    drawOn(plot, (ctx, width, height) => {
      const triangle = (x, base, point) => ctx.fill(new Path2D(`M${x - 4} ${base}h8L${x} ${point}z`));
      const fills = {};
      for (const mark of data.marks) {
        const [from, to] = [mark.x, mark.to].map((step) => plot.valToPos(step, "x"));
        if (to < -0.5 || from > width + 0.5) continue;
        const x = Math.max(0, from);
        ctx.fillStyle = fills[mark.kind] ??= colour(mark.kind);
        if (mark.kind === "finding") triangle(x, -9, -1);
        if (mark.kind === "checkpoint") triangle(x, height + 7, height);
        if (mark.kind === "restart") for (let y = 0; y < height; y += 6) ctx.fillRect(x, y, 1, 3);
        if (mark.kind === "capture") {
          ctx.globalAlpha = 0.3;
          ctx.fillRect(x, 0, Math.max(2, Math.min(width, to) - x), height);
          ctx.globalAlpha = 1;
        }
      }
      // A gap in the line is too narrow to see.
      ctx.fillStyle = colour("finding");
      ctx.textAlign = "center";
      plot.data[1].forEach((value, index) => {
        const x = value == null ? plot.valToPos(plot.data[0][index], "x") : -1;
        if (x >= 0 && x <= width) ctx.fillText("×", x, 12);
      });
    });
  }

  function describe(plot, name, show) {
    const { idx, left } = plot.cursor;
    if (idx == null) return showTip(plot, []);
    const value = plot.data[1][idx];
    const near = ({ x, to }) => plot.valToPos(x, "x") - 6 <= left && left <= plot.valToPos(to, "x") + 6;
    showTip(plot, [
      [`Step ${plot.data[0][idx].toLocaleString("en")}`],
      [`${name}: ${value == null ? "not finite" : show(value)}`, "curve"],
      ...data.marks.filter(near).slice(-5).map(({ text, kind }) => [text, kind]),
    ]);
  }

  function shareZoom(plot, scale) {
    if (scale !== "x") return;
    const { min, max } = (zoom = { ...plot.scales.x });
    for (const other of ids.map((id) => plots[id])) {
      const differs = other && (other.scales.x.min !== min || other.scales.x.max !== max);
      if (differs && other !== plot) other.setScale("x", { min, max });
    }
  }

  function number(value) {
    const size = Math.abs(value);
    if (size >= 1e15 || (size && size < 1e-3)) return Number(digits(value)).toExponential();
    return size >= 1e4 ? compact.format(value) : digits(value, 6);
  }

  function draw(id, curve, name, show, log, fromZero) {
    const positive = curve.y.every((value) => value == null || value > 0) && curve.y.some(Boolean);
    log.disabled = !positive;
    log.checked &&= positive;
    const y = log.checked ? { distr: 3 } : fromZero ? { range: (_, __, max) => [0, 1.08 * max || 1] } : {};
    const labels = (format) => (_, ticks) => ticks.map((tick) => (tick == null ? "" : format(tick)));
    const reset = (plot) => () => plot.setScale("x", whole);
    const incrs = Array.from({ length: 13 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
    mount(id, {
      height: 220,
      padding: [12, 16, 0, 0],
      scales: { x: { time: false, auto: false, min: zoom.min, max: zoom.max }, y },
      axes: [axis({ size: 30, gap: 10, space: 70, incrs, values: labels(number) }), axis({ size: 66, values: labels(show) })],
      series: [{}, { stroke: () => colour("curve"), width: 1.25, pxAlign: 0, points: { size: 4, fill: () => colour("curve"), space: 14 } }],
      cursor: { y: false, points: { size: 7 }, bind: { dblclick: reset } },
      hooks: { drawAxes: [drawMarks], setCursor: [(plot) => describe(plot, name, show)], setScale: [shareZoom] },
    }, [curve.x, curve.y]);
  }

  const stepLog = document.getElementById("step-time-log");
  stepLog.onchange = () => draw(ids[1], data.stepTime, "step time", duration, stepLog, true);
  // One long stall would flatten all the rest.
  const sorted = data.stepTime.y.toSorted((a, b) => a - b);
  stepLog.checked = sorted.at(-1) > 20 * sorted[sorted.length >> 1];
  stepLog.onchange();

  if (!data.metrics.length) return;
  const [choice, metricLog] = ["metric", "metric-log"].map((id) => document.getElementById(id));
  choice.onchange = metricLog.onchange = () => {
    const metric = data.metrics[choice.value];
    draw(ids[0], metric, metric.key, number, metricLog, false);
  };
  choice.onchange();
})();
