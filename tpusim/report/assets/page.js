// Draws the timeline and the memory charts, which share one range of cycles.
const data = JSON.parse(byId("data").textContent);
const LEFT = 104, AXIS = 24, ROW = 22, BAR = 17, CHART = 84, FEWEST_CYCLES = 16;
const view = { from: 0, to: data.cycles };

// A row is a group's heading or a track.
const rows = data.tracks.flatMap((track, at) =>
  track.group === data.tracks[at - 1]?.group ? [track] : [track.group, track]);
const plotWidth = () => Math.max(byId("tracks").clientWidth - LEFT, 1);
const xOf = (cycle, width) => LEFT + ((cycle - view.from) / (view.to - view.from)) * width;
const cycleAt = (x) => view.from + ((x - LEFT) / plotWidth()) * (view.to - view.from);

function fitted(pen, text, room, least = 90) {
  const share = room / pen.measureText(text).width;
  if (share >= 1) return text;
  return room < least ? "" : `${text.slice(0, Math.max(text.length * share - 2, 0))}…`;
}

function drawAxis(pen, width) {
  const ns = 1e9 / data.clockHz, rough = ((view.to - view.from) * ns * 110) / width;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((each) => each * decade >= rough);
  for (let tick = Math.ceil((view.from * ns) / step); tick * step < view.to * ns; tick++) {
    const x = xOf((tick * step) / ns, width);
    pen.fillStyle = theme("--muted");
    pen.fillRect(x, 4, 1, AXIS - 8);
    if (x < LEFT + width - 50) write(pen, time(tick * step, 12), x + 5, AXIS / 2, theme("--muted"));
  }
}

// Adds `level` to each column of pixels, in the measure that the cycles `from` to `to` cover it.
function cover(columns, from, to, level) {
  const width = columns.length;
  const low = Math.max(xOf(from, width) - LEFT, 0), high = Math.min(xOf(to, width) - LEFT, width);
  for (let x = Math.floor(low); x < high && low < high; x++) {
    columns[x] += level * (Math.min(x + 1, high) - Math.max(x, low));
  }
}

function coverBins(columns, levels, from, to) {
  const each = data.binCycles;
  for (let bin = Math.floor(from / each); bin * each < to; bin++) {
    cover(columns, Math.max(bin * each, from), Math.min((bin + 1) * each, to), levels[bin]);
  }
}

function drawColumns(pen, columns, most, bottom, height, colour) {
  pen.fillStyle = colour;
  columns.forEach((level, x) => {
    const tall = Math.max(Math.min(level / most, 1) * height, 1);
    if (level > 0) pen.fillRect(LEFT + x, bottom - tall, 1, tall);
  });
}

function drawTrack(pen, track, top, width) {
  write(pen, track.name, 10, top + BAR / 2 + 1, theme("--muted"));
  pen.fillStyle = theme("--paper");
  pen.fillRect(LEFT, top, width, BAR);
  // Bins are exact, so they are used until they are wider than two pixels.
  const columns = new Float64Array(width), fine = data.binCycles * width > 2 * (view.to - view.from);
  const seen = track.slices.filter(([start, cycles]) => start < view.to && start + cycles > view.from);
  if (!fine || !track.slices.length) coverBins(columns, track.busy, 0, data.cycles);
  else if (!track.whole) for (const [, , from, to] of data.stages) coverBins(columns, track.busy, from, to);
  if (fine) for (const [start, cycles, , , , busy] of seen) cover(columns, start, start + cycles, busy);
  drawColumns(pen, columns, 100, top + BAR, BAR, data.colours[track.kind]);

  const card = theme("--card");
  for (const [start, cycles, name, , , busy] of seen) {
    const left = Math.max(xOf(start, width), LEFT), right = Math.min(xOf(start + cycles, width), LEFT + width);
    if (right - left < 6 || busy < 90) continue;
    pen.fillStyle = card;
    pen.fillRect(Math.round(right) - 1, top, 1, BAR);
    if (right - left > 30) write(pen, fitted(pen, data.texts[name], right - left - 10), left + 5, top + BAR / 2 + 1, "#fff");
  }
}

// Modules or ops, each with as much of its name as fits.
function drawBars(pen, row, top, width) {
  write(pen, row.name, 10, top + BAR / 2 + 1, theme("--muted"));
  for (const [start, cycles, colour, ...names] of row.bars) {
    const left = Math.max(xOf(start, width), LEFT), room = Math.min(xOf(start + cycles, width), LEFT + width) - left;
    if (room <= 0) continue;
    pen.fillStyle = data.texts[colour];
    pen.fillRect(left, top, room > 4 ? room - 1 : room, BAR);
    if (room < 9) continue;
    const [whole, short, number] = names.map((name) => data.texts[name]);
    const fits = (text) => pen.measureText(text).width < room - 3;
    const text = [whole, short].find(fits) ?? (fitted(pen, short, room - 8, number ? 60 : 30) || [number].find(fits));
    if (text) write(pen, text, left + Math.min((room - 1 - pen.measureText(text).width) / 2, 4), top + BAR / 2 + 1, "#fff");
  }
}

function drawMemory(width) {
  const pen = begin(byId("memory"), AXIS + 2 * (CHART + 12)), blank = () => new Float64Array(width);
  const [rate, inFlight, reserved] = [blank(), blank(), blank()];
  const greatest = (values) => values.reduce((a, b) => Math.max(a, b), 1);
  drawAxis(pen, width);
  coverBins(rate, data.hbmGBps, 0, data.cycles);
  coverBins(inFlight, data.inFlightBytes, 0, data.cycles);
  for (const [, start, , end, bytes] of data.stages) cover(reserved, start, end, bytes * data.cores);
  const mostRate = greatest(data.hbmGBps), blue = data.colours.memory, pale = `${blue}44`;
  const mostBytes = greatest([...data.inFlightBytes, ...data.stages.map((stage) => stage[4] * data.cores)]);
  const charts = [
    ["HBM", `${count(mostRate)} GB/s`, mostRate, [[rate, blue, "traffic"]]],
    ["VMEM", size(mostBytes), mostBytes, [[reserved, pale, "reserved"], [inFlight, blue, "in DMAs"]]],
  ];
  charts.forEach(([name, limit, most, layers], at) => {
    const top = AXIS + at * (CHART + 12);
    write(pen, name, 0, top + 8, theme("--ink"), 600);
    write(pen, `0 to ${limit}`, 0, top + 26, theme("--muted"));
    pen.fillStyle = theme("--paper");
    pen.fillRect(LEFT, top, width, CHART);
    layers.forEach(([columns, colour, label], layer) => {
      drawColumns(pen, columns, most, top + CHART, CHART, colour);
      pen.fillRect(0, top + 42 + 18 * layer, 10, 10);
      write(pen, label, 16, top + 48 + 18 * layer, theme("--muted"));
    });
  });
}

// Marks the cycles that the slider covers.
function drawWindow(pen, width) {
  const { start, stop } = data.window, left = Math.max(xOf(start, width), LEFT);
  pen.fillStyle = theme("--accent");
  if (stop <= view.from) return;
  pen.fillRect(left, AXIS - 4, Math.max(xOf(stop, width) - left, 4), 4);
  if (start >= view.from) pen.fillRect(left, AXIS, 1, rows.length * ROW);
}

function draw() {
  const pen = begin(byId("tracks"), AXIS + rows.length * ROW), width = plotWidth();
  drawAxis(pen, width);
  rows.forEach((row, at) => {
    if (row.slices) drawTrack(pen, row, AXIS + at * ROW, width);
    else if (row.bars) drawBars(pen, row, AXIS + at * ROW, width);
    else write(pen, row, 0, AXIS + at * ROW + ROW / 2, theme("--ink"), 600);
  });
  drawWindow(pen, width);
  drawMemory(width);
  const from = Math.floor(view.from), to = Math.min(Math.ceil(view.to), from + data.window.maxCycles);
  byId("window-of-view").textContent = `--window ${from}:${to}`;
  byId("range").textContent = `Cycles ${count(view.from)} to ${count(view.to)}.`;
}

function show(from, cycles) {
  view.from = Math.max(Math.min(from, data.cycles - cycles), 0);
  view.to = view.from + cycles;
  draw();
}

function zoom(factor, around = (view.from + view.to) / 2) {
  const old = view.to - view.from, cycles = Math.min(Math.max(old / factor, FEWEST_CYCLES), data.cycles);
  show(around - ((around - view.from) * cycles) / old, cycles);
}

function describeBar(row, cycle) {
  const [start, cycles, , label] = row.bars.find(([from, length]) => from <= cycle && cycle < from + length) ?? [];
  if (!cycles) return [];
  return [data.texts[label], `${count(cycles)} cycles from ${count(start)}, ${time((cycles * 1e9) / data.clockHz)}`];
}

function describe(track, cycle) {
  if (track.bars) return describeBar(track, cycle);
  const stage = !track.whole && data.stages.find(([, start, , end]) => start <= cycle && cycle < end);
  if (stage && cycle >= stage[2]) {
    const share = track.busy[Math.floor(cycle / data.binCycles)];
    return [track.name, `${share}% of these ${count(data.binCycles)} cycles`, data.texts[stage[0]]];
  }
  const found = track.slices.find(([start, cycles]) => start <= cycle && cycle < start + cycles);
  if (!found) return [];
  const [start, cycles, name, source, step, busy, bytes, queued] = found;
  return [
    data.texts[name],
    `${count(cycles)} cycles from ${count(start)}${busy < 100 ? `, ${busy}% busy` : ""}`,
    bytes && `${size(bytes)}${queued ? `, after ${count(queued)} cycles in the queue` : ""}`,
    stage && `${data.texts[stage[0]]}${data.texts[step] && `, step ${data.texts[step]}`}`,
    data.texts[source],
  ].filter(Boolean);
}

function point(event) {
  const row = rows[Math.floor((event.offsetY - AXIS) / ROW)];
  showTip(event, row?.name && event.offsetX >= LEFT ? describe(row, cycleAt(event.offsetX)) : []);
}

for (const canvas of [byId("tracks"), byId("memory")]) {
  let held = null; // the cycle under the pointer, during a drag
  canvas.addEventListener("wheel", (event) => {
    const isWhole = view.to - view.from >= data.cycles;
    if (event.offsetX < LEFT || (isWhole && event.deltaY > 0)) return; // the page scrolls instead
    event.preventDefault();
    zoom(2 ** (-event.deltaY / (event.deltaMode ? 6 : 200)), cycleAt(event.offsetX));
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => {
    held = cycleAt(event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("lostpointercapture", () => (held = null));
  canvas.addEventListener("pointermove", (event) => {
    if (held !== null) show(view.from + held - cycleAt(event.offsetX), view.to - view.from);
  });
}
byId("tracks").addEventListener("pointermove", point);
byId("tracks").addEventListener("pointerleave", hideTip);
byId("zoom-in").addEventListener("click", () => zoom(2));
byId("zoom-out").addEventListener("click", () => zoom(0.5));
byId("reset").addEventListener("click", () => show(0, data.cycles));
window.addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
