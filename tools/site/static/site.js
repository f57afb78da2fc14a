// Fitting a page to its screen, figures that open, and search snippets without TeX.
"use strict";

(() => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const overflows = (box) => box.scrollWidth > box.clientWidth + 1;

  function stack(table) {
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("td")) {
      cell.dataset.heading = headings[cell.cellIndex];
      cell.toggleAttribute("data-blank", !cell.textContent.trim());
    }
    table.classList.add("stacked");
  }

  function fit() {
    all(".scroll-hint").forEach((hint) => hint.remove());
    all(".stacked, .wide").forEach((each) => each.classList.remove("stacked", "wide"));
    const tables = all("article table.docutils:has(thead)");
    const cramped = (table) => innerWidth < 600 && table.rows[0].cells.length > 2 && table.offsetHeight > 110 * (table.rows.length - 1);
    tables.filter((table) => overflows(table.parentElement) || cramped(table)).forEach(stack);
    const tooWide = (math) => math.offsetWidth > math.closest("p, li, article").clientWidth + 1;
    all("article span.math").filter(tooWide).forEach((math) => math.classList.add("wide"));
    for (const box of all("article :is(div, pre, .wide, mjx-container[display])").filter(overflows)) {
      if (!["auto", "scroll"].includes(getComputedStyle(box).overflowX)) continue;
      const hint = Object.assign(document.createElement("span"), { className: "scroll-hint" });
      hint.textContent = "Scroll sideways for the rest →";
      box.tabIndex = 0;
      box.after(hint);
    }
  }

  function letFiguresOpen() {
    for (const picture of all("article img:not(.slider img)")) {
      const link = picture.closest("a") ?? document.createElement("a");
      Object.assign(link, { href: picture.src, className: "full-size", title: "Open at full size" });
      if (link.isConnected) continue;
      picture.replaceWith(link);
      link.append(picture);
    }
  }

  const SYMBOLS = {
    alpha: "α", beta: "β", gamma: "γ", delta: "δ", Delta: "Δ", epsilon: "ε", eta: "η", lambda: "λ", mu: "μ", nu: "ν",
    pi: "π", rho: "ρ", tau: "τ", phi: "φ", Phi: "Φ", omega: "ω", le: "≤", ge: "≥", propto: "∝", sqrt: "√", sim: "~",
    ln: "ln", exp: "exp", Vert: "‖", lVert: "‖", rVert: "‖", lvert: "|", rvert: "|", in: "∈", pm: "±", approx: "≈",
  };

  // A formula in a sentence becomes plain symbols. One on its own line is left out, as is folded code.
  function plainSnippets() {
    const [toText, summary] = [Search.htmlToText, Search.makeSearchSummary];
    Search.makeSearchSummary = (...given) => summary(...given) ?? document.createElement("p"); // an entry of the index has no text
    Search.htmlToText = (html, anchor) => {
      const page = new DOMParser().parseFromString(html, "text/html");
      page.querySelectorAll("div.math, details").forEach((each) => each.remove());
      for (const math of page.querySelectorAll("span.math"))
        math.textContent = math.textContent
          .replace(/\\([A-Za-z]+)/g, (_, name) => SYMBOLS[name] ?? "")
          .replace(/\\\|/g, "‖")
          .replace(/\\.|[{}]/g, "");
      return toText(page.documentElement.outerHTML, anchor);
    };
  }

  addEventListener("DOMContentLoaded", () => {
    letFiguresOpen();
    if (typeof Search !== "undefined") plainSnippets();
  });
  addEventListener("load", async () => {
    await window.MathJax?.startup?.promise;
    await document.fonts.ready;
    fit();
    // Fitting changes the heights above the place that the browser has just scrolled to.
    const arrived = performance.getEntriesByType("navigation")[0]?.type === "navigate";
    if (arrived) document.querySelector(":target")?.scrollIntoView({ behavior: "instant" });
    let width = innerWidth; // a phone changes its height as it scrolls
    addEventListener("resize", () => width !== (width = innerWidth) && fit());
    addEventListener("toggle", fit, true);
    document.body.dataset.fitted = "";
  });
})();
