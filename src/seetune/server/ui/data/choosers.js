// The dialog in which the data is chosen, and every button that picks some.
{
  const dialog = () => document.getElementById("data-browser");
  const filter = () => dialog().querySelector("input");
  const entries = () => [...dialog().querySelectorAll(".entries button")];
  let place, listed = Promise.resolve();

  const list = (address) => {
    const folder = dialog().querySelector(".folder");
    const finish = nextTurn(folder, (answer) => {
      if (!answer) return;
      const refusal = answer.querySelector(".notice");
      folder.querySelector(".notice")?.remove();
      if (refusal) return folder.prepend(refusal);  // the way back stays
      place = address;
      folder.replaceChildren(answer);
    });
    listed = post(address, { filter: filter().value }).then(finish);
  };

  const open = (address) => {
    filter().value = "";
    filter().focus();
    list(address);
  };

  addEventListener("click", ({ target }) => {
    const { dataset } = target.closest("button") ?? { dataset: {} };
    if ("browse" in dataset) {
      dialog().showModal();
      open(place ?? dialog().dataset.folders);
    } else if (dataset.pick) {
      dialog().close();
      draft.change(dataset.pick);
    } else if (target.closest("#data-browser")) {
      if (dataset.open) open(dataset.open);
      if ("close" in dataset) dialog().close();
    }
  });

  addEventListener("input", ({ target }) => target.closest("#data-browser") && list(place ?? dialog().dataset.folders));

  addEventListener("keydown", async (event) => {
    if (!event.target.closest?.("#data-browser") || event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step && !(event.key === "Enter" && event.target === filter())) return;
    event.preventDefault();
    await listed;
    const stops = [filter(), ...entries()];
    if (step) stops[stops.indexOf(document.activeElement) + step]?.focus();
    else if (filter().value) entries()[0]?.click();
  });
}
