// Starts the page: asks for a key if the server wants one, then shows the job that the address names.

import { access, getAccess, getTargets, hasKey, useKey } from "./api.js";
import { byId, tell, whileBusy } from "./dom.js";
import { refreshForm, startForm } from "./form.js";
import { showJob, startJobView } from "./job.js";
import { clearRecent, jobLink, markCurrent, noteJob, refreshRecent, startRecent } from "./recent.js";
import { forget, keep, recall } from "./storage.js";
import { showTargets } from "./target.js";

function route() {
  if (byId("workspace").hidden) return;
  const id = /^#job=([\w-]+)$/.exec(location.hash)?.[1] ?? null;
  markCurrent(id);
  showJob(id, noteJob);
}

function go(hash) {
  history.pushState(null, "", hash);
  route();
}

async function enter() {
  showTargets(await getTargets());
  refreshForm();
  byId("key-form").hidden = true;
  byId("forget-key").hidden = !hasKey();
  byId("workspace").hidden = false;
  route();
  refreshRecent();
}

/** The form and the address stay as they are, so the work goes on once there is a key. */
function askForKey(message) {
  useKey("");
  forget("key");
  showJob(null);
  clearRecent();
  byId("workspace").hidden = byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  tell("key-error", message);
  byId("key").select();
}

async function tryKey() {
  const key = byId("key").value.trim();
  if (!/^[!-~]+$/.test(key)) return tell("key-error", "That is not a key. Paste it alone, with nothing around it.");
  useKey(key);
  try {
    await enter();
    keep("key", key, byId("remember-key").checked);
    byId("key").value = "";
    if (byId("job").hidden) byId("model").focus();
  } catch (error) {
    if (error.status !== 401) tell("key-error", error.message);
  }
}

async function start() {
  try {
    if ((await getAccess()).keys_required) {
      useKey(recall("key"));
      if (!hasKey()) return askForKey(null);
    }
    await enter();
  } catch (error) {
    if (error.status !== 401) tell("page-error", `${error.message} Reload this page to go on.`);
  }
}

access.addEventListener("refused", ({ detail }) => askForKey(hasKey() ? detail.message : null));
byId("forget-key").addEventListener("click", () => askForKey(null));
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  whileBusy(event.target.querySelector("button"), tryKey);
});
window.addEventListener("hashchange", route);
startForm((job) => go(jobLink(job.id)));
startJobView(() => {
  clearRecent();
  go("#");
  byId("model").focus();
  refreshRecent();
});
startRecent();
start();
