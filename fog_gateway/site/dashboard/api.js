// The API client. The token is kept in sessionStorage and sent only in the Authorization header.

const READ_TIMEOUT_MS = 8000;
const WRITE_TIMEOUT_MS = 20_000;
const DOWNLOAD_TIMEOUT_MS = 600_000;

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}
export class UnauthorizedError extends Error {}
export class UnreachableError extends Error {}

export const tokenStore = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  clear: () => sessionStorage.removeItem("token"),
};

async function sendRequest(path, { query = {}, token = tokenStore.get(), timeout, readBody, ...options }) {
  const rejectionMessage = "The gateway does not accept this token.";
  // A header value must be printable ASCII, so any other token is rejected without a request.
  if (!/^[ -~]+$/.test(token ?? "")) throw new UnauthorizedError(rejectionMessage);
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  let response, body;
  try {
    response = await fetch(`api/${path}${parameters.size ? `?${parameters}` : ""}`, {
      ...options,
      headers: { Authorization: `Bearer ${token}`, "Content-Type": "application/json" },
      cache: "no-store",
      signal: AbortSignal.timeout(timeout),
    });
    if (response.status === 204) return null;
    body = await (response.ok && readBody ? readBody(response) : response.json());
  } catch {
    if (!response || response.ok) {
      throw new UnreachableError(`The gateway did not respond${options.method ? ", so it may still have made the change" : ""}.`);
    }
  }
  if (response.status === 401) throw new UnauthorizedError(rejectionMessage);
  if (!response.ok) throw new ApiError(response.status, body?.detail ?? `The gateway responded with status ${response.status}.`);
  return body;
}

// Escapes each segment, so that an ID from a packet or a link cannot add a segment or a query.
export const buildPath = (...segments) => segments.map(encodeURIComponent).join("/");

export const getJson = (path, query) => sendRequest(path, { query, timeout: READ_TIMEOUT_MS });
export const getIdentity = (token) => sendRequest("me", { token, timeout: READ_TIMEOUT_MS });
export const sendJson = (method, path, body) => sendRequest(path, { method, body: JSON.stringify(body), timeout: WRITE_TIMEOUT_MS });

// A plain link cannot send the token, so the file is fetched first.
export async function downloadFile(path, query, fileName) {
  const blob = await sendRequest(path, { query, timeout: DOWNLOAD_TIMEOUT_MS, readBody: (response) => response.blob() });
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: fileName });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
