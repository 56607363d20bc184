// The cards, frames and links of a film, as SVG. Their sizes come from viz/geometry.py.

const TITLE_HEIGHT = 28;
const ROW_HEIGHT = 20;
const BESIDE_TITLE = { op: 140, gradient: 80, value: 72, folded: 92, section: 92 };
const SHARED = "by the same cast";

function label(x, y, name, words, anchor = "start") {
  return svg("text", { x, y, class: name, "text-anchor": anchor }, words);
}

function pill(x, y, width, name, words) {
  const shape = svg("rect", { x: x - width / 2, y: y - 8, width, height: 16, rx: 8 });
  return svg("g", { class: name }, shape, fitted(label(x, y, "", words, "middle"), width - 10, "bold 11px"));
}

const castWidth = (words) => 14 + 5.7 * words.length;
const castPill = (x, y, words, kind = "") => pill(x, y, castWidth(words), `amp-cast ${kind}`.trim(), words);

/** A small boxed plus or minus. */
function foldSign(x, y, isFolded) {
  const strokes = `M${x - 3.5} ${y}h7` + (isFolded ? `M${x} ${y - 3.5}v7` : "");
  const shape = svg("rect", { x: x - 7, y: y - 7, width: 14, height: 14, rx: 3 });
  return svg("g", { class: "amp-fold-sign" }, shape, svg("path", { d: strokes }));
}

/** `colors` are a fill for the light theme and one for the dark, or nothing. */
function paint(element, colors) {
  const mix = colors && `color-mix(in srgb, ${colors[1]} var(--amp-darkness), ${colors[0]})`;
  element.style.setProperty("--amp-paint", mix ?? "");
  return element;
}

/** A card's element, and the function that gives it the look of a step. */
function drawCard(card) {
  const [x, y, width, height] = card.box;
  const isFolded = card.kind === "folded" || card.kind === "section";
  const middle = TITLE_HEIGHT / 2 + 0.5;
  const element = svg("g", {
    class: "amp-node",
    transform: `translate(${x} ${y})`,
    "data-key": card.key,
    "data-name": card.name,
    "data-kind": card.kind,
    "data-phase": card.phase,
  });
  const rx = card.kind === "value" ? 14 : 7;
  const halo = { x: -4, y: -4, width: width + 8, height: height + 8, rx: rx + 3 };
  element.append(svg("title", {}, card.name), svg("rect", { class: "amp-halo", ...halo }));
  if (isFolded) element.append(svg("rect", { class: "amp-body", x: 3, y: 3, width, height, rx }));
  element.append(svg("rect", { class: "amp-body", width, height, rx }));

  const title = label(isFolded ? 30 : 11, middle, "amp-title", "");
  if (card.owner) title.append(svg("tspan", { class: "amp-owner" }, `${card.owner} `));
  title.append(card.label);
  element.append(fitted(title, width - BESIDE_TITLE[card.kind], "bold 13px"));

  let state = label(width - (card.opClass ? 68 : 11), middle, "amp-state", "", "end");
  const bar = svg("g", { class: "amp-shares" });
  if (isFolded) {
    const sign = foldSign(16, middle, true);
    sign.dataset.unfold = card.key;
    sign.prepend(svg("title", {}, `Unfold ${card.name}`));
    element.append(sign, label(width - 10, middle, "amp-small", card.size, "end"));
    state = label(10, height - 13, "amp-small", "");
    if (card.kind === "folded") element.append(bar);
    if (card.casts && card.kind === "folded") {
      element.append(castPill(width - 8 - castWidth(card.casts) / 2, TITLE_HEIGHT + 15, card.casts));
    }
  }
  const note = label(11, height - 13, "amp-small amp-note", "");
  if (card.kind === "folded") {
    note.setAttribute("y", TITLE_HEIGHT + ROW_HEIGHT * (card.rows.length + 1) + 15);
    state.setAttribute("y", TITLE_HEIGHT + 15);
  }
  element.append(state, note);
  if (card.opClass) {
    element.append(pill(width - 34, middle - 0.5, 52, `amp-class amp-${card.opClass}`, card.opClass));
  }
  if (card.forced || card.hasRegion) {
    const [words, size] = card.forced ? ["kept", 36] : ["region", 46];
    element.append(pill(width - 5 + size / 2, middle - 0.5, size, "amp-flag", words));
  }
  card.rows.forEach((row, index) => {
    const line = TITLE_HEIGHT + ROW_HEIGHT * index + (isFolded ? ROW_HEIGHT + 15 : 7);
    const isPill = row.isCast || row.isQuantization;
    element.append(
      fitted(label(11, line, row.isQuantization ? "amp-small amp-late" : "amp-small", row.label), width - 22 - (isPill ? castWidth(row.text) : 6 * row.text.length), "11px"),
      isPill
        ? castPill(width - 8 - castWidth(row.text) / 2, line, row.text, row.isQuantization ? "amp-quantization" : "")
        : label(width - 11, line, "amp-small amp-late", row.text, "end"),
    );
  });

  let look = null;
  function show(step) {
    if (look === card.looks[step]) return;
    look = card.looks[step];
    element.dataset.state = look.state;
    element.classList.toggle("amp-new", Boolean(look.isNew));
    state.textContent = card.kind === "section" ? card.note : look.text;
    if (isFolded) fitted(state, width - 20 - (card.kind === "folded" && card.casts ? castWidth(card.casts) : 0), "11px");
    note.textContent = card.kind === "section" ? "" : (look.note ?? card.note);
    fitted(note, width - 22, "bold 11px");
    paint(element, look.paint);
    const total = (look.shares ?? []).reduce((sum, [, count]) => sum + count, 0);
    let left = 10;
    bar.replaceChildren();
    for (const [name, count] of look.shares ?? []) {
      const share = ((width - 20) * count) / total;
      bar.append(svg("rect", { x: left, y: 26, width: share, height: 5, "data-state": name }));
      left += share;
    }
  }
  return { element, show };
}

function drawFrame(frame) {
  const [x, y, width, height] = frame.box;
  const element = svg("g", { class: "amp-frame", "data-kind": frame.kind, "data-key": frame.key });
  element.append(svg("rect", { x, y, width, height, rx: 10 }));
  const canFold = frame.kind !== "column" && frame.kind !== "region";
  const heading = svg("g", {}, label(x + (canFold ? 27 : 10), y + 14, "amp-heading", frame.title));
  if (canFold) {
    heading.dataset.fold = frame.key;
    heading.append(svg("title", {}, `Fold ${frame.title}`), foldSign(x + 15, y + 14, false));
  }
  return { element, heading: svg("g", { "data-kind": frame.kind }, heading) };
}

/** A link's line, and its cast, which goes on top of all lines. */
function drawLink(link) {
  const points = link.route.slice(0, -1);
  const [[endX, endY], [tipX, tipY]] = link.route.slice(-2);
  const [dx, dy] = [(tipX - endX) * 0.5, (tipY - endY) * 0.5];
  const head = `M${tipX} ${tipY}L${endX - dy} ${endY + dx}L${endX + dy} ${endY - dx}Z`;
  const element = svg(
    "g",
    { class: "amp-link", "data-phase": link.phase },
    svg("path", { class: "amp-wire", d: `M${points[0]}C${points.slice(1).join(" ")}` }),
    svg("path", { class: "amp-arrow", d: head }),
  );
  if (!link.spot) return { element, cast: "" };
  if (link.cast) return { element, cast: castPill(...link.spot, link.cast) };
  return { element, cast: label(...link.spot, "amp-small amp-late amp-shared", SHARED, "middle") };
}

/** The film's links, with a `spot` for each cast at which it covers as little as it can. */
function withCastSpots({ links, cards }) {
  const taken = cards.map((card) => card.box);
  return links.map((link) => {
    if (!link.cast && !link.sharesCast) return link;
    // Between neighbors, a cast sits low, under any frame's heading. On a long way, in the middle.
    const tipY = link.route.at(-1)[1];
    const [top, bottom] = [link.route[0][1], tipY].sort((a, b) => a - b);
    const isPassed = ({ phase, box }) => phase === link.phase && box[1] > top && box[1] + box[3] < bottom;
    const level = cards.some(isPassed) ? (top + bottom) / 2 : bottom - (tipY === bottom ? 19 : 15);
    const width = castWidth(link.cast || SHARED);
    const boxAt = ([x, y]) => [x - width / 2, y - 8, width, 16];
    const near = taken.filter((box) => box[1] < bottom + 8 && box[1] + box[3] > top - 8);
    const cost = (point) =>
      Math.abs(point[1] - level) + near.reduce((sum, box) => sum + overlap(box, boxAt(point)), 0);
    const costs = pointsAlong(link.route.slice(0, -1)).map((point) => [cost(point), point]);
    const [, spot] = costs.reduce((best, each) => (each[0] < best[0] ? each : best));
    taken.push(boxAt(spot));
    return { ...link, spot };
  });
}

/** The area that two boxes share. */
function overlap(a, b) {
  const shared = (axis) => Math.min(a[axis] + a[axis + 2], b[axis] + b[axis + 2]) - Math.max(a[axis], b[axis]);
  return Math.max(shared(0), 0) * Math.max(shared(1), 0);
}

/** Points on a chain of cubic curves. */
function pointsAlong(chain) {
  const points = [];
  for (let start = 0; start + 3 < chain.length; start += 3) {
    for (let t = 0; t <= 1; t += 1 / 32) {
      const weights = [(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t * t * (1 - t), t ** 3];
      points.push([0, 1].map((axis) => weights.reduce((sum, w, i) => sum + w * chain[start + i][axis], 0)));
    }
  }
  return points;
}
