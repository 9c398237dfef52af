// Calls the REST API with the console's cookie.

import { end, signedIn } from "./session.js";

export class Problem extends Error {
  constructor({ code, cause, remedy, choices }) {
    super(cause);
    Object.assign(this, { code, remedy, choices });
  }
}

const UNREACHABLE = {
  code: "unreachable",
  cause: "The request did not reach the server, or its answer was lost.",
  remedy: "Check the network and try again.",
};

// Resolves to the finished request. Unlike fetch, this reports an upload's progress.
export function send(method, url, { body, headers = {}, type = "blob", onProgress, signal } = {}) {
  return new Promise((resolve, reject) => {
    signedIn.throwIfAborted();
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    request.open(method, url);
    request.responseType = type;
    for (const header of Object.entries({ "X-Wardround-Console": "1", ...headers })) request.setRequestHeader(...header);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => {
      if (request.status === 401) end();
      if (signedIn.aborted) reject(signedIn.reason);
      else resolve(request);
    };
    request.onerror = () => reject(new Problem(UNREACHABLE));
    request.onabort = () => reject(signal?.reason ?? new Problem(UNREACHABLE));
    signal?.addEventListener("abort", () => request.abort());
    request.send(body);
  });
}

export async function post(url, { method = "POST", ...options }) {
  const request = await send(method, url, options);
  if (request.status < 400) return request;
  if (request.getResponseHeader("Content-Type") === "application/problem+json") throw new Problem(await json(request));
  throw new Problem({ cause: `The server, or a proxy, answered with status ${request.status}.`, remedy: "Try again." });
}

export async function json(request) {
  return JSON.parse(await request.response.text());
}
