// The Ask tab's picture, which is sent once, when it is dropped, pasted or chosen.
{
  const byId = (id) => document.getElementById(id);
  let latest = null;

  async function take(file) {
    const form = byId("ask"), refusal = byId("ask-refusal");
    refusal.replaceChildren();
    latest = file;
    form.setAttribute("aria-busy", "true");
    // A file's own type might be taken for a form's.
    const answer = await post(form.dataset.upload, file.slice(0, file.size, "application/octet-stream"));
    if (latest !== file) return;
    form.removeAttribute("aria-busy");
    if (answer?.querySelector("[name=picture]")) setPicture(answer);
    else if (answer) refusal.append(answer);
  }

  /** The answers go with their picture, so that none is corrected beside another. */
  function setPicture(...content) {
    byId("ask-picture").replaceChildren(...content);
    byId("ask-replies").replaceChildren(byId("ask-unasked").content.cloneNode(true), byId("ask-holding") ?? "");
    const address = new URL(location.href);
    for (const name of ["question", "picture"]) address.searchParams.delete(name);
    history.replaceState(null, "", address);
  }

  const hasFiles = (transfer) => byId("ask") && transfer.types.includes("Files");

  for (const name of ["dragover", "dragleave", "drop"]) {
    addEventListener(name, (event) => {
      if (!hasFiles(event.dataTransfer)) return;
      event.preventDefault();  // the browser would leave the page for the file
      byId("ask").classList.toggle("dragged-over", name === "dragover");
      if (name === "drop" && event.dataTransfer.files.length) take(event.dataTransfer.files[0]);
    });
  }

  addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    // Office programs copy a picture of the text along with it.
    const isText = types.includes("text/plain") && types.includes("text/html") && event.target.matches("textarea");
    if (!hasFiles(event.clipboardData) || !files.length || isText) return;
    event.preventDefault();
    take(files[0]);
  });

  addEventListener("change", ({ target }) => {
    if (!target.matches("#ask [type=file]") || !target.files.length) return;
    take(target.files[0]);
    target.value = "";  // so that the same file can be chosen again
  });

  addEventListener("click", ({ target }) => {
    if (target.id !== "ask-remove") return;
    setPicture();
    byId("ask").querySelector("[type=file]").focus();
  });

  addEventListener("keydown", (event) => {
    const isSending = event.key === "Enter" && (event.ctrlKey || event.metaKey);
    if (isSending && event.target.matches("#ask *, .correct form *")) event.target.closest("form").requestSubmit();
  });

  // The address names what was asked, so that a reload shows it again.
  addEventListener("shown", ({ target }) => {
    const asked = target.id === "ask-replies" && target.querySelector("[data-asked]");
    if (!asked) return;
    history.replaceState(null, "", asked.dataset.asked);
    refresh(target.querySelector("[data-part]"));  // the same question may have failed before
  });
}
