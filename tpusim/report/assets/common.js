// What every page's script needs. It sets text, and never markup.
"use strict";
const byId = (id) => document.getElementById(id);
const theme = (name) => getComputedStyle(document.body).getPropertyValue(name);
const count = (number) => Math.round(number).toLocaleString("en-US");

function scaled(value, base, units, digits = 3) {
  const step = Math.min(Math.floor(Math.log(Math.max(value, 1)) / Math.log(base)), units.length - 1);
  return `${Number((value / base ** step).toPrecision(digits))} ${units[step]}`;
}
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"]);
const time = (ns, digits) => scaled(ns, 1000, ["ns", "µs", "ms", "s"], digits);

function begin(canvas, height) {
  const ratio = window.devicePixelRatio;
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * ratio;
  canvas.height = height * ratio;
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.textBaseline = "middle";
  return pen;
}

function write(pen, text, x, y, colour, weight = 400) {
  pen.font = `${weight} 12px system-ui, sans-serif`;
  pen.fillStyle = colour;
  pen.fillText(text, x, y);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines.length;
  tip.textContent = lines.join("\n");
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
}
const hideTip = () => (byId("tip").hidden = true);

// A browser is slow to show the title of a picture's point, so it goes in the tip instead.
for (const title of document.querySelectorAll(".point > title")) {
  const point = title.parentNode;
  point.setAttribute("aria-label", title.textContent);
  point.addEventListener("pointermove", (event) => {
    const groups = new Set(document.elementsFromPoint(event.clientX, event.clientY).map((each) => each.dataset.group));
    const hidden = [...groups].filter((group) => group && group !== point.dataset.group);
    showTip(event, [title.textContent, ...hidden.slice(0, 10).map((group) => `Also here: ${group}`)]);
  });
  point.addEventListener("pointerleave", hideTip);
  title.remove();
}
