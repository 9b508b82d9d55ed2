for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "descending" ? 1 : -1;
    const key = (row) => Number(row.cells[heading.cellIndex].dataset.key);
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    body.append(...[...body.rows].sort((a, b) => sign * (key(a) - key(b))));
  });
}

// The file holds a shared kernel's assembly once.
function showChosen() {
  for (const link of document.querySelectorAll("main a")) {
    link.classList.toggle("chosen", link.getAttribute("href") === location.hash);
  }
  const section = document.getElementById(location.hash.slice(1));
  const kernel = section?.querySelector(".kernel");
  if (kernel && !section.querySelector("pre")) {
    section.append(document.getElementById(kernel.textContent).querySelector("pre").cloneNode(true));
  }
}

addEventListener("hashchange", showChosen);
showChosen();
