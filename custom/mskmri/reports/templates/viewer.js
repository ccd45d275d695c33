// The slice viewer of the reports and of the review page.
//
// A stack is { count, start, window: [low, high], letters, slice(index) }, and may have an `aspect` (a pixel's height
// over its width), and heat(index) with its `peak`. Both functions give { width, height, values }, or a promise of it.
const HEAT_COLOURS = {{ heat_colours | tojson }};

async function decodeGrey(source) {
  const image = Object.assign(new Image(), { src: source });
  await image.decode();
  const { width, height } = image;
  const context = new OffscreenCanvas(width, height).getContext("2d");
  context.drawImage(image, 0, 0);
  return { width, height, values: context.getImageData(0, 0, width, height).data.filter((_, i) => i % 4 === 0) };
}

function paint({ width, height, values }, colour) {
  const image = new ImageData(width, height);
  values.forEach((value, i) => colour(value, image.data, 4 * i));
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

class Viewer {
  constructor(element) {
    this.element = element;
    this.stage = element.querySelector(".stage");
    this.canvas = element.querySelector("canvas");
    this.slider = element.querySelector("input[type=range]");
    this.drawings = 0;
    element.addEventListener("input", () => this.draw());
    new ResizeObserver(() => this.draw()).observe(this.stage);
    this.stage.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.stage.addEventListener("pointerdown", (event) => this.stage.setPointerCapture(event.pointerId));
    this.stage.addEventListener("pointermove", (event) => this.drag(event));
    this.stage.addEventListener("contextmenu", (event) => event.preventDefault());
    this.stage.addEventListener("dblclick", () => this.reset());
    this.reset();
  }

  show(stack) {
    this.stack = stack;
    if (stack) Object.assign(this.slider, { max: stack.count - 1 }).value = stack.start;
    this.stage.querySelectorAll(".letter").forEach((letter, i) => { letter.textContent = stack?.letters[i] ?? ""; });
    return this.reset();
  }

  reset() {
    const [low, high] = this.stack?.window ?? [0, 1];
    Object.assign(this, { level: (low + high) / 2, width: high - low, zoom: 1, x: 0, y: 0 });
    return this.draw();
  }

  step(slices) {
    this.slider.valueAsNumber += slices;
    this.draw();
  }

  magnify(factor) {
    const zoom = Math.min(16, Math.max(1, this.zoom * factor));
    const shift = zoom === 1 ? 0 : zoom / this.zoom;
    Object.assign(this, { zoom, x: this.x * shift, y: this.y * shift });
    this.draw();
  }

  wheel(event) {
    event.preventDefault();
    if (event.ctrlKey) this.magnify(event.deltaY < 0 ? 1.2 : 1 / 1.2);
    else this.step(Math.sign(event.deltaY));
  }

  drag({ buttons, shiftKey, movementX, movementY }) {
    if (!buttons) return;
    if (buttons === 1 && !shiftKey) {
      this.level += (movementY * this.width) / 300;
      this.width *= Math.exp(movementX / 200);
    } else {
      this.x += movementX;
      this.y += movementY;
    }
    this.draw();
  }

  isChecked(name) {
    return Boolean(this.element.querySelector(`input[name=${name}]`)?.checked);
  }

  async draw() {
    const { stack, canvas } = this;
    const index = this.slider.valueAsNumber;
    const drawing = ++this.drawings;
    const [slice, heat] = await Promise.all([stack?.slice(index), this.isChecked("heat") && stack?.heat?.(index)]);
    if (drawing !== this.drawings) return;
    canvas.width = this.stage.clientWidth * devicePixelRatio;
    canvas.height = this.stage.clientHeight * devicePixelRatio;
    this.element.querySelector("output").textContent = stack ? `Slice ${index + 1} of ${stack.count}` : "";
    this.element.querySelectorAll("rect").forEach((bar, i) => bar.classList.toggle("current", i === index));
    const isZoomed = this.zoom > 1 ? `, zoom ${this.zoom.toFixed(1)}` : "";
    const [width, level] = [this.width, this.level].map((value) => Number(value.toPrecision(3)));
    this.stage.querySelector(".window").textContent = stack ? `W ${width}, L ${level}${isZoomed}` : "";
    if (!slice) return;

    const tall = slice.height * (stack.aspect ?? 1);
    const scale = Math.min(canvas.width / slice.width, canvas.height / tall) * this.zoom;
    const left = (canvas.width - slice.width * scale) / 2 + this.x * devicePixelRatio;
    const top = (canvas.height - tall * scale) / 2 + this.y * devicePixelRatio;
    const layers = [this.greyLayer(slice), ...(heat ? [this.heatLayer(heat)] : [])];
    for (const layer of layers) canvas.getContext("2d").drawImage(layer, left, top, slice.width * scale, tall * scale);
  }

  greyLayer(slice) {
    const low = this.level - this.width / 2;
    const gain = 255 / this.width;
    return paint(slice, (value, pixels, at) => {
      pixels[at] = pixels[at + 1] = pixels[at + 2] = (value - low) * gain;
      pixels[at + 3] = 255;
    });
  }

  heatLayer(heat) {
    const gain = this.isChecked("amplify") ? 1 : this.stack.peak;
    return paint(heat, (value, pixels, at) => {
      const colour = 4 * Math.floor(value * gain);
      for (let channel = 0; channel < 4; channel++) pixels[at + channel] = HEAT_COLOURS[colour + channel];
    });
  }
}

for (const data of document.querySelectorAll(".viewer script")) {
  const { slices, heat, ...rest } = JSON.parse(data.textContent);
  const pictures = { slice: (i) => decodeGrey(slices[i]), heat: heat.length ? (i) => decodeGrey(heat[i]) : null };
  new Viewer(data.closest(".viewer")).show({ ...rest, ...pictures, count: slices.length, window: [0, 255] });
}
