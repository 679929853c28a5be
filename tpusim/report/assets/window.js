// The slider: each core's bundle, stall and MXUs, and the DMAs in flight, at one cycle.
{
  const { start, stop, causes, cores, copies, lines, texts, ...shown } = data.window;
  const LISTED = 7, STRIP_ROW = 14, NO_WORK = ["idle", "this core has no work", "transparent"];
  let now = shown.opening, playing = null; // the animation frame that is due, while it plays

  const holding = (spans) => spans.find(([from, to]) => from <= now && now < to);
  const code = (text) => element("code", "", text);
  const clipped = (...children) => {
    const made = element("div", "clipped", ...children);
    return Object.assign(made, { title: children.map((child) => child.textContent ?? child).join(" ") });
  };

  function instructions(bundle) {
    const fields = shown.bundles[bundle] ?? [];
    return Array.from({ length: fields.length / 3 }, (_, at) => fields.slice(3 * at, 3 * at + 3));
  }

  // A bundle's instructions, under the source lines that they come from.
  function byLine(bundle) {
    const all = instructions(bundle);
    return [...new Set(all.map(([, , line]) => line))].map((line) => {
      const [place, text] = lines[line];
      const own = all.filter((each) => each[2] === line).map(([text, unit]) =>
        element("span", "instruction", element("span", "unit", shown.units[unit]), code(text)));
      return element("div", "line", element("div", "", element("span", "place", place || "the compiler's own"), code(text)), ...own);
    });
  }

  function stallNote([from, to, what, why]) {
    return element("div", "stall", element("b", "", `Stalled: waits for ${texts[what]}, until cycle ${count(to)}.`),
      element("div", "note", `Cycle ${count(now - from + 1)} of this stall's ${count(to - from)}.`), element("div", "", texts[why]));
  }

  function quietNote(core, last) {
    const before = last < 0 ? "" : ` The last bundle was in cycle ${count(start + core.issued[last])}:`;
    return [element("div", "note", `Nothing issues while latencies pass.${before}`), element("div", "past", ...byLine(core.bundles[last]))];
  }

  function listed(core, at, due) {
    const cycle = start + core.issued[at], all = instructions(core.bundles[at]);
    const row = element("div", cycle === due ? "current" : "", element("span", "", count(cycle).padStart(count(stop).length, "\u00a0")),
      clipped(all.map(([text]) => text).join(" ; ")), element("span", "", lines[all[0][2]][0]));
    row.addEventListener("click", () => jump(cycle));
    return row;
  }

  function coreView(core, number) {
    const [where, cause] = [element("span", "where clipped"), element("span", "cause")];
    const [current, listing] = [element("div", "now"), element("div", "listing")];
    const causeOf = core.causes.flatMap(([each, cycles]) => Array(cycles).fill(causes[each] ?? NO_WORK));
    const mxus = core.mxus.flatMap((mxu, unit) =>
      mxu.launches.length + mxu.loads.length + mxu.pops.length ? [mxuView(`MXU ${unit}`, mxu, shown.mxuSize, shown.peColours)] : []);
    const unused = core.mxus.length - mxus.length;
    const note = mxus.length ? `${unused} of its MXUs ${unused > 1 ? "do" : "does"} nothing` : "No MXU works";
    const root = element("div", "core", element("h3", "", `Core ${number}`, where, cause),
      element("div", "program", current, listing),
      element("div", mxus.length > 2 ? "mxus" : mxus.length ? "mxus few" : "mxus none", ...mxus.map((mxu) => mxu.root),
        ...(unused ? [element("div", "note", `${note} in these cycles.`)] : [])));
    listing.style.height = `${20 * LISTED}px`;
    byId("cores").append(root);

    return () => {
      const [name, meaning, colour] = causeOf[now - start], visit = holding(core.visits), stall = holding(core.stalls);
      const next = (core.issued.findIndex((each) => start + each >= now) + 1 || core.issued.length + 1) - 1;
      root.style.setProperty("--cause", colour);
      cause.textContent = `${name}: ${meaning}`;
      where.textContent = where.title = visit ? [texts[visit[2]], texts[visit[4]] && `step ${texts[visit[4]]}`, `piece ${visit[3]}`].filter(Boolean).join(" · ") : "";
      if (stall) current.replaceChildren(stallNote(stall), ...byLine(stall[4]));
      else if (start + core.issued[next] === now) current.replaceChildren(...byLine(core.bundles[next]));
      else if (visit) current.replaceChildren(...quietNote(core, next - 1));
      else current.replaceChildren(element("div", "note", "This core has no work left in this kernel."));
      const first = Math.max(Math.min(next - 2, core.issued.length - LISTED), 0);
      listing.replaceChildren(...core.issued.slice(first, first + LISTED).map((_, at) => listed(core, first + at, stall?.[1] ?? now)));
      for (const mxu of mxus) mxu.draw(now);
    };
  }

  const inFlight = (cycle) => copies.filter(([started, done]) => started < cycle && cycle < done);
  const mostCopies = Math.max(1, ...copies.slice(0, 500).map(([started]) => inFlight(started + 1).length));
  byId("copies").style.height = `${22 * Math.min(mostCopies, 8)}px`; // so that the page below stays still

  function drawCopies() {
    const awaited = cores.map((core) => copies[holding(core.stalls)?.[5]]);
    const rows = inFlight(now).map((copy) => {
      const [started, done, core, name, queue, bytes, line] = copy;
      const progress = Object.assign(element("progress", ""), { max: done - started, value: now - started });
      return element("div", awaited.includes(copy) ? "copy awaited" : "copy", clipped(texts[name]),
        clipped(`${size(bytes)}, ${texts[queue]} queue${cores.length > 1 ? `, core ${core}` : ""}`), clipped(lines[line][0]),
        progress, clipped(`cycles ${count(started)} to ${count(done)}`));
    });
    byId("copies").replaceChildren(...(rows.length ? rows : [element("div", "note", "None.")]));
  }

  function drawStrip() {
    const pen = begin(byId("strip"), cores.length * (STRIP_ROW + 2)), width = byId("strip").clientWidth;
    const xOf = (cycles) => (cycles / (stop - start)) * width;
    cores.forEach((core, number) => {
      let done = 0;
      for (const [cause, cycles] of core.causes) {
        pen.fillStyle = causes[cause]?.[2] ?? theme("--paper");
        pen.fillRect(xOf(done), number * (STRIP_ROW + 2), xOf(cycles), STRIP_ROW);
        done += cycles;
      }
    });
    pen.fillStyle = theme("--ink");
    pen.fillRect(xOf(now - start + 0.5) - 1, 0, 2, cores.length * (STRIP_ROW + 2));
  }

  const views = [...cores.map(coreView), drawCopies, drawStrip];

  function go(cycle) {
    now = Math.min(Math.max(cycle, start), stop - 1);
    byId("slider").value = byId("cycle").value = now;
    for (const view of views) view();
  }

  function pause() {
    cancelAnimationFrame(playing);
    playing = null;
    byId("play").textContent = "Play";
  }

  function jump(cycle = now) {
    pause();
    go(cycle);
  }

  function play() {
    if (playing !== null) return pause();
    let exact = now === stop - 1 ? start : now, last = null;
    const frame = (milliseconds) => {
      exact += ((milliseconds - (last ?? milliseconds)) * byId("speed").value) / 1000;
      last = milliseconds;
      playing = requestAnimationFrame(frame);
      if (Math.floor(exact) !== now) go(Math.floor(exact));
      if (now === stop - 1) pause();
    };
    playing = requestAnimationFrame(frame);
    byId("play").textContent = "Pause";
  }

  const sorted = (cycles) => cycles.sort((a, b) => a - b);
  const issues = sorted(cores.flatMap((core) => core.issued.map((cycle) => start + cycle)));
  const stalls = sorted(cores.flatMap((core) => core.stalls.map(([from]) => Math.max(from, start))));
  const actions = {
    back: () => jump(now - 1),
    forward: () => jump(now + 1),
    play,
    "previous-bundle": () => jump(issues.findLast((cycle) => cycle < now)),
    "next-bundle": () => jump(issues.find((cycle) => cycle > now)),
    "next-stall": () => jump(stalls.find((cycle) => cycle > now) ?? stalls[0]),
  };
  const KEYS = { ArrowLeft: ["back", "previous-bundle"], ArrowRight: ["forward", "next-bundle"], " ": ["play"], s: ["next-stall"] };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  byId("next-stall").disabled = !stalls.length;
  byId("cycles").addEventListener("keydown", (event) => {
    const id = KEYS[event.key]?.[Number(event.shiftKey)], isOwn = event.key === " " ? "button, select" : "#cycle, select";
    if (!id || event.ctrlKey || event.metaKey || event.altKey || event.target.matches(isOwn)) return;
    event.preventDefault();
    actions[id]();
  });
  byId("slider").addEventListener("input", (event) => jump(Number(event.target.value)));
  byId("cycle").addEventListener("focus", pause);
  byId("cycle").addEventListener("change", (event) => jump(Math.round(event.target.value)));
  byId("strip").addEventListener("click", (event) =>
    jump(start + Math.floor((event.offsetX / event.target.clientWidth) * (stop - start))));
  window.addEventListener("resize", drawStrip);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawStrip);
  go(now);
}
