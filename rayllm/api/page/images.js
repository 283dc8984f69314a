// The images that wait in the box for the next message, as data URLs.
import { $, notify } from "./common.js";

const MAX_BYTES = 1 << 20; // a larger file is scaled down, since every later message sends it again
const MAX_SIDE = 2048;
const SERVED_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

export let attached = [];

export const thumbnail = (src) => Object.assign(new Image(), { src, alt: "Attached image" });

export function setAttached(urls) {
  attached = urls;
  const buttons = urls.map((url, index) => {
    const button = Object.assign(document.createElement("button"), { type: "button", className: "quiet" });
    button.ariaLabel = button.title = `Remove image ${index + 1}`;
    button.onclick = () => {
      setAttached(attached.filter((_, other) => other !== index));
      $("#prompt").focus();
    };
    button.append(thumbnail(url));
    return button;
  });
  $("#attached").replaceChildren(...buttons);
  $("#prompt").required = !urls.length;
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && SERVED_TYPES.includes(file.type))
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  const scale = Math.min(MAX_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  notify("#failure");
  for (const file of files)
    await asDataUrl(file).then(
      (url) => setAttached([...attached, url]),
      () => notify("#failure", `${file.name} is not an image that this browser can read.`),
    );
}

$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or choosing the same file again would do nothing
};
$("#prompt").onpaste = (event) => {
  // A word processor puts a picture of the text beside the text.
  if (!event.clipboardData.files.length || event.clipboardData.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...event.clipboardData.files]);
};
