for (const viewer of document.querySelectorAll(".viewer")) {
  const find = (selector) => viewer.querySelector(selector);
  const data = JSON.parse(find("script").textContent);
  const slider = find("input[type=range]");
  const toggle = find("input[type=checkbox]");

  const show = () => {
    const index = slider.valueAsNumber;
    find(".slice").src = data.slices[index];
    find("output").textContent = `Slice ${index + 1} of ${data.slices.length}`;
    if (toggle) {
      find(".heat").src = data.heat[index];
      find(".heat").hidden = !toggle.checked;
      viewer.querySelectorAll("rect").forEach((bar, i) => bar.classList.toggle("current", i === index));
    }
  };
  viewer.addEventListener("input", show);
  find(".stage").addEventListener("wheel", (event) => {
    event.preventDefault();
    slider.valueAsNumber += Math.sign(event.deltaY);
    show();
  }, { passive: false });
  show();
}
