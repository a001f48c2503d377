import { setMaxListeners } from "node:events";

/** Returns what stops listening. `AbortSignal.any` would leak into a signal that lives long. */
export function onAbort(signal: AbortSignal, listener: () => void): () => void {
  // Many calls may share a signal, which Node.js would take for a leak.
  setMaxListeners(0, signal);
  signal.addEventListener("abort", listener);
  return () => signal.removeEventListener("abort", listener);
}

/** Rejects as soon as the signal aborts, even if the work pays it no heed. */
export function unlessAborted<T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> {
  signal.throwIfAborted();
  return new Promise<T>((resolve, reject) => {
    const unlisten = onAbort(signal, () => reject(signal.reason));
    (async () => work())().then(resolve, reject).finally(unlisten);
  });
}
