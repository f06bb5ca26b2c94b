// The list of runs closes as a menu does.
{
  const openList = () => document.querySelector(".run-chooser[open]");

  for (const kind of ["click", "focusin"]) {
    addEventListener(kind, ({ target }) => target.closest?.(".run-chooser") || openList()?.removeAttribute("open"));
  }

  addEventListener("keydown", ({ key }) => {
    if (key !== "Escape") return;
    openList()?.querySelector("summary").focus();
    openList()?.removeAttribute("open");
  });
}
