// Fitting the slides, turning them with a clicker, and keeping the speaker's window in step.

const LEAST_FIGURE_HEIGHT = 400; // Text under a figure may shrink it to this, and no further.
const DIVISIBLE = ".divisible, .paragraph, ul, ol, table, tbody";

function overflows(body) {
  const figure = body.querySelector(":scope > img");
  const full = figure && (body.clientWidth * figure.getAttribute("height")) / figure.getAttribute("width");
  const squeezed = figure && figure.offsetHeight < Math.min(full, LEAST_FIGURE_HEIGHT) - 1;
  return body.scrollHeight > body.clientHeight || squeezed;
}

// Move the last piece of `from` to the start of `to`. A block moves whole if others stay behind.
// The only block is divided instead: `to` gets an empty twin of it, which collects its lines.
function moveLast(from, to) {
  const blocks = [...from.children].filter((block) => !block.matches("img, thead"));
  const last = blocks.at(-1);
  if (blocks.length > 1) return to.insertBefore(last, to.querySelector(":scope > :not(img, thead)"));
  if (!last?.matches(DIVISIBLE)) return null;
  if (!last.twin) {
    last.twin = to.insertBefore(last.cloneNode(), to.querySelector(":scope > :not(img, thead)"));
    if (last.tHead) last.twin.append(last.tHead.cloneNode(true));
  }
  const moved = moveLast(last, last.twin);
  if (last.matches("ol")) last.twin.start = last.start + last.children.length;
  return moved;
}

// Text is never made smaller. What does not fit goes on to a further slide, with the same figure.
// Only the browser knows its fonts, so this cannot be done when the site is built.
function fit(slide) {
  const body = slide.querySelector(".body");
  slide.style.display = "flex";
  if (overflows(body)) {
    const further = slide.cloneNode(true);
    const rest = further.querySelector(".body");
    rest.replaceChildren(...rest.querySelectorAll(":scope > img"));
    while (overflows(body) && moveLast(body, rest));
    // A line that ends in a colon stays with what it leads to.
    if (body.textContent.trim().endsWith(":")) moveLast(body, rest);
    if (rest.textContent.trim()) {
      slide.after(further);
      fit(further);
    }
  }
  slide.style.display = "";
}

// A clicker sends Page Up and Page Down, or the arrows, and a control that has the focus would take
// them. Only someone who has reached the control with Tab keeps Up and Down for it.
function turnPagesFromControls() {
  const back = ["PageUp", "ArrowLeft", "ArrowUp"];
  const onwards = ["PageDown", "ArrowRight", "ArrowDown", " "];
  let byTab = false;
  addEventListener("pointerdown", () => (byTab = false));
  const onKey = (event) => {
    byTab ||= event.key === "Tab";
    if (!event.target.closest?.(".explorer") || ![...back, ...onwards].includes(event.key)) return;
    event.stopPropagation();
    if (byTab && ["ArrowUp", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    event.target.blur();
    back.includes(event.key) ? Reveal.prev() : Reveal.next();
  };
  addEventListener("keydown", onKey, { capture: true });
}

// The speaker's window shows this page again, in frames. reveal.js keeps their slides in step, and
// this does so for the controls. Messages also work from a file, where windows share no storage.
function shareControls() {
  const controls = [...document.querySelectorAll(".explorer :is(input, select)")];
  const projector = window !== parent && parent.opener;
  const others = new Set(projector ? [projector] : []);
  const tell = (other) => other.postMessage({ controls: controls.map((c) => c.value) }, "*");
  addEventListener("input", (event) => event.isTrusted && others.forEach(tell));
  addEventListener("message", ({ data, source }) => {
    if (data?.joins && source.parent.opener === window) {
      others.add(source);
      tell(source);
    } else if (data?.controls && others.has(source)) {
      controls.forEach((control, index) => {
        if (control.value === data.controls[index]) return;
        control.value = data.controls[index];
        control.dispatchEvent(new Event("input", { bubbles: true }));
      });
      others.forEach((other) => other !== source && tell(other));
    }
  });
  if (projector) projector.postMessage({ joins: true }, "*");
}

addEventListener("load", () => {
  document.querySelectorAll(".slides > section").forEach(fit);
  document.querySelectorAll(".slides > section").forEach((slide, index, all) => {
    slide.querySelector("footer .page")?.append(`${index + 1} / ${all.length}`);
  });
  turnPagesFromControls();
  shareControls();
  Reveal.initialize({
    width: 1280,
    height: 720,
    margin: 0,
    display: "flex",
    center: false,
    controls: false,
    hash: true,
    navigationMode: "linear", // Up and Down turn the page too.
    transition: "none",
    scrollActivationWidth: null, // A phone gets the same slides, and no other layout.
    plugins: [RevealNotes],
  });
});
