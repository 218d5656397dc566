// The report's 3D view. Its data come from scene.py.
const scene = JSON.parse(document.getElementById("scene").textContent);
const control = (id) => document.getElementById(id);
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // plotly reads tags in its labels
const brief = (number) => Number(number.toPrecision(4));
const AXES = ["x", "y", "z"];
const WARM = [[0, "#ffffcc"], [0.5, "#fd8d3c"], [1, "#800026"]]; // as in the pictures, and unlike the tracks
const PAUSE_MS = 150;
const decode = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

const library = new Blob([decode(control("plotly").textContent)]).stream().pipeThrough(new DecompressionStream("gzip"));
new Function(await new Response(library).text()).call(window);

// Whole numbers from 0 for `low` to the last but one for `high`. The last is NaN.
function unpack({ data, bytes, low, high }) {
  const raw = decode(data);
  const last = 256 ** bytes - 1;
  const codes = bytes === 1 ? raw : new Uint16Array(raw.buffer);
  return Array.from(codes, (code) => (code === last ? NaN : low + ((high - low) * code) / (last - 1)));
}

function colours({ label, low, high, signed }, x, rising = "Viridis") {
  const colorbar = { title: { text: plain(label), side: "right" }, x, len: 0.7, thickness: 14, exponentformat: "e" };
  return { cmin: low, cmax: high, colorscale: signed ? "RdBu" : rising, colorbar };
}

function trackTraces({ tracks }) {
  if (!tracks || !control("tracks").checked) return [];
  const all = [...tracks.position, tracks.speed].map(unpack);
  const rows = tracks.present.slice(0, Math.ceil((tracks.present.length * control("crowd").value) / 100));
  const end = all[0].findIndex((value, row) => row > rows.at(-1) && Number.isNaN(value)); // of the last one's track
  const [x, y, z, known] = all.map((values) => (end < 0 ? values : values.slice(0, end)));
  const speed = known.map((value) => value || 0);
  const present = (values) => rows.map((row) => values[row]);
  control("crowd-value").textContent = `${rows.length} of ${tracks.of}`;
  const common = { type: "scatter3d", hoverinfo: "skip" };
  const marker = { size: 2, color: present(speed), ...colours(scene.speed, 1), showscale: true };
  return [
    { ...common, name: "tracks", mode: "lines", x, y, z, line: { width: 2.5, color: speed, ...colours(scene.speed, 1) } },
    { ...common, name: "particles", mode: "markers", x: present(x), y: present(y), z: present(z), marker },
  ];
}

function vortexTraces({ fields }) {
  const rotation = (scene.quantities.rotation.high * control("level").value) / 100; // the root of Q
  control("level-value").textContent = `${brief(rotation ** 2)} /${scene.time_unit}²`;
  if (!control("vortices").checked || !fields.rotation) return [];
  const value = unpack(fields.rotation).map((own) => own || 0);
  const [xs, ys, zs] = scene.nodes;
  const hidden = { show: false };
  return [
    {
      type: "isosurface",
      name: "vortices",
      x: value.map((_, n) => xs[n % xs.length]),
      y: value.map((_, n) => ys[Math.floor(n / xs.length) % ys.length]),
      z: value.map((_, n) => zs[Math.floor(n / (xs.length * ys.length))]),
      value,
      isomin: rotation,
      isomax: rotation * 1.0001,
      surface: { count: 1 },
      caps: { x: hidden, y: hidden, z: hidden },
      colorscale: [[0, "#a9b8c8"], [1, "#a9b8c8"]],
      showscale: false,
      flatshading: false,
      lightposition: { x: 30000, y: 30000, z: 100000 },
      lighting: { ambient: 0.55, diffuse: 0.7, specular: 0.1, facenormalsepsilon: 0, vertexnormalsepsilon: 0 },
      hoverinfo: "skip",
    },
  ];
}

function sliceTraces({ fields }) {
  const key = control("quantity").value;
  const values = fields[key] && unpack(fields[key]);
  const strides = [1, scene.nodes[0].length, scene.nodes[0].length * scene.nodes[1].length];
  const traces = AXES.flatMap((name, normal) => {
    const index = Number(control(`at-${name}`).value);
    control(`at-${name}-value`).textContent = `${brief(scene.nodes[normal][index])} ${scene.unit}`;
    if (!values || !control(`slice-${name}`).checked) return [];
    const [down, across] = [0, 1, 2].filter((axis) => axis !== normal);
    const over = (cell) => scene.nodes[down].map((_, i) => scene.nodes[across].map((_, j) => cell(i, j)));
    const value = (i, j) => values[index * strides[normal] + i * strides[down] + j * strides[across]];
    const place = (axis) => (i, j) => scene.nodes[axis][axis === normal ? index : axis === down ? i : j];
    return {
      type: "surface",
      name: `slice ${name}`,
      x: over(place(0)),
      y: over(place(1)),
      z: over((i, j) => (Number.isNaN(value(i, j)) ? NaN : place(2)(i, j))), // a hole where there is no vector
      surfacecolor: over((i, j) => value(i, j) || 0),
      ...colours(scene.quantities[key], scene.has_tracks ? 1.09 : 1, WARM),
      lighting: { ambient: 1, diffuse: 0, specular: 0 },
      hoverinfo: "skip",
    };
  });
  return traces.map((trace, nth) => ({ ...trace, showscale: nth === 0 }));
}

const sides = scene.bounds.map(([low, high]) => high - low);
const layout = {
  margin: { l: 0, r: 0, t: 0, b: 0 },
  showlegend: false,
  uirevision: "kept", // the camera stays where the user put it
  scene: {
    hovermode: false,
    dragmode: "orbit",
    aspectmode: "manual",
    aspectratio: Object.fromEntries(AXES.map((name, axis) => [name, (2 * sides[axis]) / Math.hypot(...sides)])),
    camera: { up: { x: 0, y: 1, z: 0 }, eye: { x: 0.9, y: 0.6, z: 2.1 }, center: { x: 0, y: -0.1, z: 0 } },
    ...Object.fromEntries(
      AXES.map((name, axis) => [
        `${name}axis`,
        { title: { text: plain(`${name} (${scene.unit})`) }, range: scene.bounds[axis], showspikes: false },
      ]),
    ),
  },
};
const config = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["orbitRotation", "pan3d", "zoom3d", "resetCameraLastSave3d", "toImage"]],
};

async function draw() {
  const instant = scene.instants[control("time").value];
  const withheld = scene.nodes && !instant.fields[control("quantity").value];
  control("time-value").textContent = instant.label + (withheld ? `, which has no ${control("quantity").value}` : "");
  const frame = { type: "scatter3d", mode: "none", name: "box", x: [sides[0]], y: [NaN], z: [NaN] }; // keeps the axes
  const fields = scene.nodes ? [...vortexTraces(instant), ...sliceTraces(instant)] : [];
  await Plotly.react("view", [frame, ...trackTraces(instant), ...fields], layout, config);
}

let playing = null;
async function advance() {
  control("time").value = (Number(control("time").value) + 1) % scene.instants.length;
  await draw();
  if (playing) playing = setTimeout(advance, PAUSE_MS);
}

control("play").addEventListener("click", () => {
  clearTimeout(playing);
  playing = playing ? null : setTimeout(advance);
  control("play").textContent = playing ? "Pause" : "Play";
});
control("controls").addEventListener("input", draw);
draw();
