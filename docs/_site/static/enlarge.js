// On a phone, a figure that fits the screen has labels too small to read. So it starts large, to be
// scrolled sideways, with its title as text. An explorer starts whole, so that a change can be seen.
document.addEventListener("DOMContentLoaded", () => {
  const make = (tag, className) => Object.assign(document.createElement(tag), { className });
  for (const image of document.querySelectorAll(".cell_output img, .explorer img")) {
    const [frame, button] = [make("div", "figure-frame"), make("button", "enlarge")];
    const show = (large) => {
      frame.classList.toggle("large", large);
      button.textContent = large ? "Scroll sideways, or show the whole figure" : "Enlarge the figure";
    };
    const isStill = !image.closest(".explorer");
    image.replaceWith(frame, button);
    frame.append(image);
    if (isStill) {
      frame.before(Object.assign(make("p", "figure-words"), { textContent: image.alt.split(". ")[0] }));
    }
    button.onclick = image.onclick = () => show(!frame.classList.contains("large"));
    show(isStill);
  }
});
