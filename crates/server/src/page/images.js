// Turns an image's file into a `data:` URL that the server takes.
//
// A conversation stores its images, and sends them again with each message. So a large one is made smaller here.

const MAX_FILE_BYTES = 64 << 20;
/** A file in one of the server's formats is sent as it is, up to this size. */
const MAX_UNCHANGED_BYTES = 2 << 20;
const SERVER_FORMATS = ["image/png", "image/jpeg", "image/webp"];
/** Any other becomes a JPEG whose longer side has at most so many pixels. */
const MAX_SIDE = 2048;
const JPEG_QUALITY = 0.92;

/** An SVG is attached as text. */
export function isImage(file) {
  return file.type.startsWith("image/") && file.type !== "image/svg+xml";
}

/** Resolves to the URL, or throws an Error whose message is fit to show. */
export async function readImage(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`“${file.name}” is over the limit of ${MAX_FILE_BYTES >> 20} MiB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`“${file.name}” is not an image that this browser can read. Save it as a PNG or a JPEG.`);
  });
  const staysAsItIs = SERVER_FORMATS.includes(file.type) && file.size <= MAX_UNCHANGED_BYTES;
  const blob = staysAsItIs ? file : await toJpeg(bitmap);
  bitmap.close();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” cannot be read.`));
    reader.readAsDataURL(blob);
  });
}

/** The bitmap has been turned as its EXIF says. What is transparent becomes white. */
function toJpeg(bitmap) {
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const scaled = (pixels) => Math.max(1, Math.round(pixels * scale));
  const canvas = new OffscreenCanvas(scaled(bitmap.width), scaled(bitmap.height));
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}
