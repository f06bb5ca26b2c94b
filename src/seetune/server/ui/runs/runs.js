// The printed address shows Runs or Data, whichever fits. With that view's own address, a reload stays there.
addEventListener("DOMContentLoaded", () => {
  const view = document.querySelector(".top nav [aria-current]");
  if (view && location.pathname.endsWith("/")) history.replaceState(null, "", view.pathname + location.search);
});

// Resume turns into Stop at once, so the second half of a double click must not press that.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".view-runs #next")) event.preventDefault();
});
