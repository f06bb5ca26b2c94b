// Parts of the page that the server renders, and the forms that ask it to act.
//
// <div data-part="ADDRESS">     gets its content from that address, when it appears and on refresh(part).
//   data-filled                 says that the server has filled it already.
//   data-follows-draft          loads it again whenever the draft changes.
// <form data-action="ADDRESS">  is posted, and the answer goes into the element that data-target names, or else into
//                               the form's <output>. Then the parts that data-refresh selects are loaded again.
// An answer may hold <template data-again="SECONDS">, <template data-go="ADDRESS"> or <template data-new-draft>.
// With <template data-keeps="SELECTOR">, a part that holds such an element stays as it is, and asks again.

const TAB = Math.random().toString(36).slice(2);
const RETRY_SECONDS = 2;
const turns = new WeakMap();
let requests = 0, latestAnswered = 0;

/** Returns the answer as a fragment, or null if the server is gone. `body` is a list of fields, or a file. */
async function post(address, body = []) {
  const url = new URL(address, location.href);
  url.searchParams.set("tab", TAB);
  if (!(body instanceof Blob)) {
    body = new URLSearchParams(body);
    if (draft.text !== null) body.set("draft", draft.text);
  }
  // A browser reads no answer before it has sent all, which the server does not wait for.
  const tooLarge = document.getElementById("too-large");
  if (body instanceof Blob && body.size > tooLarge.dataset.bytes) return tooLarge.content.cloneNode(true);
  const number = ++requests;
  let status = 0, text = "", isOwn = false;
  try {
    const response = await fetch(url, { method: "POST", body });
    [status, text, isOwn] = [response.status, await response.text(), response.headers.has("Seetune-Page")];
  } catch {
    // The banner says so.
  }
  const isGone = !status || (status >= 500 && !isOwn);  // a proxy answers for a server that has ended
  if (number > latestAnswered) {  // a slow answer says nothing of the server now
    latestAnswered = number;
    document.getElementById("unreachable").hidden = !isGone;
    document.getElementById("restarted").hidden = status !== 401;
  }
  if (isGone || status === 401) return null;
  const answer = document.createElement("template");
  answer.innerHTML = text;
  return answer.content;
}

/** Gives `element` the children of `wanted`. What is alike stays in place, with its focus, text and scrolling. */
function morph(element, wanted) {
  let place = element.firstChild;
  for (const next of [...wanted.childNodes]) {
    const kept = next.id ? [...element.children].find((child) => child.id === next.id) : place;
    const isAlike = kept && kept.nodeName === next.nodeName && kept.id === next.id && next.nodeName !== "TEMPLATE" &&
      kept.dataset?.part === next.dataset?.part;
    const node = isAlike ? kept : next;
    if (node === place) place = place.nextSibling;
    else element.insertBefore(node, place);
    if (isAlike) update(kept, next);
  }
  while (place) {
    const left = place;
    place = place.nextSibling;
    left.remove();
  }
}

function update(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  if (node.dataset.part) return;  // it loads itself
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === "open" || node.getAttribute(name) === wanted.getAttribute(name)) continue;
    if (wanted.hasAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
    else node.removeAttribute(name);
  }
  if (node.nodeName !== "OUTPUT" || wanted.hasChildNodes()) morph(node, wanted);  // it holds an action's answer
}

/** Puts an answer into an element, and does what it asks for. `again` is called when it asks to be repeated. */
function show(element, answer, again) {
  const newDraft = answer.querySelector("[data-new-draft]")?.dataset.newDraft;
  const address = answer.querySelector("[data-go]")?.dataset.go;
  if (newDraft) draft.take(JSON.parse(newDraft));
  if (address) return location.assign(address);
  morph(element, answer);
  settle(element, again);
}

function settle(element, again) {
  const isOwn = (wish) => !element.contains(wish.closest("[data-part]")?.parentNode ?? null);
  const wish = [...element.querySelectorAll("[data-again]")].find(isOwn);
  if (wish && again) setTimeout(again, 1000 * wish.dataset.again);
  for (const part of element.querySelectorAll("[data-part]")) {
    if (turns.has(part)) continue;
    if ("filled" in part.dataset) settle(part, nextTurn(part, () => refresh(part)));
    else refresh(part);
  }
  element.dispatchEvent(new CustomEvent("shown", { bubbles: true }));
}

/** Returns `work` in a form that does nothing once the element has had a later turn, or has left the page. */
function nextTurn(element, work) {
  const turn = {};
  turns.set(element, turn);
  return (...given) => turns.get(element) === turn && element.isConnected && work(...given);
}

async function refresh(part) {
  const finish = nextTurn(part, (answer) => {
    const again = nextTurn(part, () => refresh(part));
    if (!answer) return setTimeout(again, 1000 * RETRY_SECONDS);
    const kept = answer.querySelector("[data-keeps]")?.dataset.keeps;
    if (kept && part.querySelector(kept)) return setTimeout(again, 300);
    part.removeAttribute("aria-busy");
    show(part, answer, again);
  });
  finish(await post(part.dataset.part));
}

async function act(form, button) {
  const fields = [...new FormData(form, button)];
  const named = form.dataset.target ? document.querySelector(form.dataset.target) : form.querySelector("output");
  const target = named ?? document.getElementById("failures");
  form.setAttribute("aria-busy", "true");
  await draft.settled;
  const sent = draft.text, answer = await post(button?.dataset.action ?? form.dataset.action, fields);
  form.removeAttribute("aria-busy");
  if (!answer) return;
  // The press was meant for that draft, and not for one that is half typed.
  show(target, answer, () => form.isConnected && (draft.text === sent ? act(form, button) : target.replaceChildren()));
  if (form.dataset.refresh) document.querySelectorAll(form.dataset.refresh).forEach(refresh);
}

addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.action) return;
  event.preventDefault();
  if (!form.hasAttribute("aria-busy")) act(form, event.submitter);
});

addEventListener("pagehide", () => navigator.sendBeacon(`${document.body.dataset.leaves}&tab=${TAB}`));

// Back may bring a page as it was left, with the fields of an older draft.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

addEventListener("DOMContentLoaded", async () => {
  if (document.querySelector("[data-key], [data-draft], [data-follows-draft]")) await draft.edit();
  settle(document.body);
});
