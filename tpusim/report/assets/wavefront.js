// Draws an MXU at a cycle, a pixel for each PE. What is issued in cycle t reaches PE(k, c) in cycle
// t + k + c, and so shows there from the next cycle on.
function mxuView(name, { launches, loads, pops, earlier_rows: earlierRows }, side, colours) {
  const rgba = (colour) => 0xff000000 | parseInt(colour.match(/\w\w/g).reverse().join(""), 16);
  const shades = Object.fromEntries(Object.entries(colours).map(([part, each]) => [part, each.map(rgba)]));
  const clamp = (value, most) => Math.min(Math.max(value, 0), most);

  function panel(className, height) {
    const canvas = Object.assign(element("canvas", className), { width: side, height });
    const image = new ImageData(side, height), pixels = new Uint32Array(image.data.buffer);
    return { canvas, pixels, show: () => canvas.getContext("2d").putImageData(image, 0, 0) };
  }
  const panels = [panel("array", side), panel("shadow", side), panel("results", 1)];
  const [array, shadow, results] = panels, [caption, state] = [element("div", "caption"), element("div", "state")];

  // Paints the PEs of a block that the wavefronts issued from `from` up to `to` have reached last.
  function paint({ pixels }, colour, cycle, from, to, [row, rows, col, cols] = [0, side, 0, side]) {
    for (let k = row; k < row + rows; k++) {
      const low = Math.max(cycle - to - k, col), high = Math.min(cycle - from - k, col + cols);
      if (low < high) pixels.fill(colour, k * side + low, k * side + high);
    }
  }

  function draw(cycle) {
    let loading = false, entering = 0, inside = 0, waiting = earlierRows;
    for (const { pixels } of panels) pixels.fill(0);
    for (const [pushed, written, switched, replaced, expires, tile, ...block] of loads) {
      if (cycle < pushed || cycle >= expires) continue;
      loading ||= cycle <= written;
      paint(shadow, shades.shadow[tile % 2], cycle, written, switched, block);
      paint(array, shades.weights[tile % 2], cycle, switched, replaced, block);
    }
    launches.forEach(([start, rows, rate], number) => {
      const entered = (by) => clamp((by - start) * rate, rows), end = start + Math.ceil(rows / rate);
      const left = entered(cycle - 2 * side + 2);
      entering += entered(cycle + 1) - entered(cycle);
      inside += entered(cycle) - left;
      waiting += left;
      if (cycle <= start || cycle >= end + 2 * side) return;
      paint(array, shades.rows[number % 2], cycle, start, end);
      paint(results, shades.results[0], cycle - side + 1, start, end, [0, 1, 0, side]);
    });
    waiting -= 8 * pops.filter((popped) => popped < cycle).length;
    for (const each of panels) each.show();
    state.textContent = `${entering} entering\n${inside} inside\n${waiting} to pop`;
    caption.textContent = loading ? "loading" : "next weights";
  }

  for (const { canvas, pixels } of [array, shadow]) {
    canvas.addEventListener("pointerleave", hideTip);
    canvas.addEventListener("pointermove", (event) => {
      const [k, c] = [event.offsetY, event.offsetX].map((at) => clamp(Math.floor((at / canvas.clientWidth) * side), side - 1));
      const has = (part) => shades[part].includes(pixels[k * side + c] | 0);
      const what = has("rows") ? "A row is passing" : has("weights") ? "Holds a weight" : has("shadow") ? "Holds its next weight" : "Empty";
      showTip(event, [`${name}, PE (${k}, ${c})`, what]);
    });
  }
  const root = element("div", "mxu", element("div", "", array.canvas, results.canvas),
    element("div", "beside", element("div", "", element("b", "", name), element("div", "", "Rows:"), state),
      element("div", "", caption, shadow.canvas)));
  return { root, draw };
}
