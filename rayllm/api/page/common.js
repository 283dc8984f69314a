// Whatever a model or the server writes goes in by textContent, so it stays text.
export const $ = (selector, within = document) => within.querySelector(selector);
export const clone = (template) => $(template).content.firstElementChild.cloneNode(true);

export function notify(selector, text = "") {
  const notice = $(selector);
  if (notice.textContent !== text) notice.textContent = text; // or a screen reader would say it again
  notice.hidden = !text;
}

// Paths are relative, so that the page works under a route prefix. Every failure is an Error that a person can read.
export async function call(path, options = {}) {
  const key = $("#key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key holds a character that no key has. Paste it again.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response) throw new Error("The server cannot be reached.");
  if (response.status === 401)
    throw new Error(key ? "The server does not accept this API key." : "This server needs an API key. Enter it above.");
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy answers in plain text while the application is away
  throw new Error(body?.error?.message ?? `The server is not serving (HTTP ${response.status}).`);
}
