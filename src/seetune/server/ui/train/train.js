// The Train view: the editor's line numbers, and the way of each remark to its field or its line.
{
  const all = (selector) => [...document.querySelectorAll(`#train ${selector}`)];
  const byId = (id) => document.getElementById(id);
  let marks = new Map(), isPressing = false;

  /** The text lies behind the editor once more, where it gives the lines their numbers and the editor its height. */
  function drawLines() {
    const lines = document.createDocumentFragment();
    for (const [index, text] of byId("train-text").value.split("\n").entries()) {
      lines.append(Object.assign(document.createElement("div"), { textContent: text, className: marks.get(index + 1) ?? "" }));
    }
    byId("train-lines").replaceChildren(lines);
  }

  function slotOf({ dataset: { about, line } }) {
    const hasField = all("[data-setting]").some(({ dataset }) => dataset.setting === about);
    return byId(hasField ? `said-${about}` : Number(line) ? "said-yaml" : "said-start");
  }

  /** Returns the field or the editor that a slot's remarks are about. */
  const controlOf = (slot) => slot.parentNode.querySelector("[data-key], [data-draft]");

  function placeRemarks() {
    if (isPressing) return;  // the press has left a field, and the answer must not move Start from under the pointer
    const said = all("[data-remarks]").flatMap(({ content }) => [...content.children]);
    // The estimate, the check and Start may all find one fault. The last has the most to say of it.
    const words = (one) => one.querySelector("span").textContent;
    const repeats = (one, later) => later.dataset.about === one.dataset.about && words(later).endsWith(words(one));
    const remarks = said.filter((one, index) => !said.slice(index + 1).some((later) => repeats(one, later)));
    for (const slot of all(".train-said")) {
      const own = remarks.filter((one) => slotOf(one) === slot), errors = own.filter((one) => one.matches(".error"));
      const wanted = document.createDocumentFragment();
      wanted.append(...(errors.length ? errors : own).map((one) => one.cloneNode(true)));
      morph(slot, wanted);
      const control = controlOf(slot);
      if (!control) continue;
      const described = new Set(control.getAttribute("aria-describedby")?.split(" ")).add(slot.id);
      control.setAttribute("aria-describedby", [...described].join(" "));
      control.setAttribute("aria-invalid", errors.length > 0);
    }
    marks = new Map(remarks.filter((one) => one.matches(".error")).map((one) => [Number(one.dataset.line), "refused"]));
    drawLines();
  }

  function showDefaults(defaults) {
    for (const field of all("[data-key]").filter(({ dataset }) => dataset.key in defaults)) {
      const value = defaults[field.dataset.key], empty = field.options?.[0];
      // What a written key would be without its line is not known.
      if (empty) empty.text = field.value ? empty.dataset.plain : value;
      else field.placeholder = value;
    }
  }

  function showLine(number) {
    const editor = byId("train-text"), lines = editor.value.split("\n");
    const start = lines.slice(0, number - 1).reduce((sum, line) => sum + line.length + 1, 0);
    editor.focus({ preventScroll: true });
    editor.setSelectionRange(start, start + (lines[number - 1] ?? "").length);
    byId("train-lines").children[number - 1]?.scrollIntoView({ block: "nearest" });
  }

  function focusFirstRefusal() {
    const first = all(".train-said > .error")[0];
    if (first?.parentNode.id === "said-yaml") showLine(Number(first.dataset.line));
    else if (first) controlOf(first.parentNode)?.focus();
  }

  function press({ target }) {
    const button = target.closest("button");
    if (button?.dataset.showLine) showLine(Number(button.dataset.showLine));
    else if (button && "estimateAgain" in button.dataset) refresh(button.closest("[data-part]"));
    else if (button?.dataset.changes) {
      const slot = button.closest(".train-said");
      (slot ? controlOf(slot) : all(".primary")[0]).focus();  // the button is about to go
    }
  }

  function takeOpened(notice) {
    const before = draft.text;
    draft.text = JSON.parse(notice.dataset.text);
    notice.hidden = before === null || before === draft.text;
    notice.querySelector("button").addEventListener("click", () => {
      draft.text = before;
      draft.edit();
      notice.hidden = true;
      byId("train-text").focus();
    });
  }

  addEventListener("DOMContentLoaded", () => {
    if (!byId("train")) return;
    if (byId("train-opened")) takeOpened(byId("train-opened"));
    // Without `from` in the address, a reload keeps the edits.
    const address = new URL(location.href);
    address.searchParams.delete("from");
    history.replaceState(null, "", address);

    const [answer] = all(".train-start output"), [chooser] = all(".train-open");
    let started = null;
    addEventListener("shown", ({ target }) => {
      const defaults = target.querySelector("[data-defaults]")?.dataset.defaults;
      if (defaults) showDefaults(JSON.parse(defaults));
      placeRemarks();
      if (target !== answer) return;
      started = draft.text;
      focusFirstRefusal();
    });
    document.addEventListener("draft", () => {
      if (draft.text !== started) answer.replaceChildren();
      drawLines();
    });
    byId("train-text").addEventListener("input", drawLines);
    byId("train").addEventListener("click", press);
    byId("train").addEventListener("mousedown", ({ target, button }) => (isPressing = !button && !!target.closest("button")));
    addEventListener("mouseup", () => {
      isPressing = false;
      setTimeout(placeRemarks);
    });
    addEventListener("click", ({ target }) => (chooser.open &&= chooser.contains(target)));
    chooser.addEventListener("keydown", ({ key }) => {
      if (key !== "Escape") return;
      chooser.open = false;
      chooser.firstElementChild.focus();
    });
  });
}
