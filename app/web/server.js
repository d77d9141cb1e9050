/* global percent */
/* exported call, describeLoad, describeProgress */
// How the dashboard and the chat page ask the server.

// A URL with credentials in it cannot be fetched, and the browser sends those that it was given anyway.
const address = (path) => new URL(path, location.origin + location.pathname);

// Gives the response, or throws the server's message with the response's `status` and the body's `loading`.
async function call(path, options) {
  const response = await fetch(address(path), options);
  if (response.ok) return response;
  const { error, loading } = await response.json().catch(() => ({})); // A proxy's error page is not JSON.
  const message = (error && error.message) || `HTTP status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status, loading });
}

function timeLeft(seconds) {
  const whole = Math.ceil(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const two = (number) => String(number).padStart(2, "0");
  return `${hours > 0 ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)} left`;
}

// `all` is 0 and `left`, in seconds, is null where the server does not know them yet.
function describeProgress({ done, all, left }) {
  if (all === 0) return "starting";
  return left === null ? percent(done, all) : `${percent(done, all)}, ${timeLeft(left)}`;
}

// The `loading` of /status as a task. It is empty between the stages of a load.
function describeLoad({ task = "loading", bytes: all = 0, done = 0, seconds_left: left = null }) {
  return { title: `${task[0].toUpperCase()}${task.slice(1)}`, done, all, left };
}
