// The last minute of /metrics, and the rates and latencies that follow from them.

const WINDOW_S = 60;
const SAMPLE = /^(torchless_\w+)(?:\{(.*)\})? (\S+)/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

let samples = [];
let readings = [];

export function record(text) {
  samples = text.split("\n").flatMap(parseLine);
  const reading = { time: performance.now() / 1000, buckets: bucketsByKey() };
  readings = [...readings.filter(({ time }) => time >= reading.time - WINDOW_S), reading];
}

/** The latest value, summed over the series that have these labels. */
export function latest(name, labels = {}) {
  const matches = (sample) => Object.entries(labels).every(([key, value]) => sample.labels[key] === value);
  return samples.reduce((total, sample) => total + (sample.name === name && matches(sample) ? sample.value : 0), 0);
}

/**
 * The calls of a version, a module or all: `{ total, rate, median, slowest, points }`. `slowest` is the 99th percentile.
 * Each point has the last three for the time between two readings, and `x` from 0 to 1 across the window.
 */
export function traffic(labels = {}) {
  const counts = readings.map(({ buckets }) => buckets.get(keyOf(labels)) ?? new Map());
  const whole = new Map();
  const points = readings.slice(1).map(({ time }, index) => {
    const added = difference(counts[index + 1], counts[index]);
    for (const [bound, calls] of added) addTo(whole, bound, calls);
    const rate = (added.get(Infinity) ?? 0) / (time - readings[index].time);
    return { x: 1 - (readings.at(-1).time - time) / WINDOW_S, rate, ...latencies(added) };
  });
  return { total: counts.at(-1)?.get(Infinity) ?? 0, rate: points.at(-1)?.rate, ...latencies(whole), points };
}

function parseLine(line) {
  const [, name, pairs = "", value] = line.match(SAMPLE) ?? [];
  const unescaped = (text) => text.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
  const labels = Object.fromEntries([...pairs.matchAll(LABEL)].map(([, key, text]) => [key, unescaped(text)]));
  return name ? [{ name, labels, value: Number(value) }] : [];
}

const addTo = (buckets, bound, calls) => buckets.set(bound, (buckets.get(bound) ?? 0) + calls);

const keyOf = ({ module, version }) => JSON.stringify([module, version]);

/** For each version, for each module and for all of them, how many calls took at most each bound. */
function bucketsByKey() {
  const buckets = new Map();
  for (const { labels, value } of samples.filter(({ name }) => name === "torchless_call_seconds_bucket")) {
    for (const key of [labels, { module: labels.module }, {}].map(keyOf)) {
      if (!buckets.has(key)) buckets.set(key, new Map());
      addTo(buckets.get(key), labels.le === "+Inf" ? Infinity : Number(labels.le), value);
    }
  }
  return buckets;
}

/** Counts fall when a module is unloaded or the server restarts, and then say nothing of that interval. */
function difference(after, before) {
  const added = [...after].map(([bound, calls]) => [bound, calls - (before.get(bound) ?? 0)]);
  return new Map(added.some(([, calls]) => calls < 0) ? [] : added);
}

const latencies = (buckets) => ({ median: quantile(buckets, 0.5), slowest: quantile(buckets, 0.99) });

/** It interpolates within a bucket, as Prometheus does. */
function quantile(buckets, fraction) {
  const rank = fraction * buckets.get(Infinity);
  if (!rank) return undefined;
  let [low, below] = [0, 0];
  for (const [high, calls] of [...buckets].sort(([a], [b]) => a - b)) {
    if (calls >= rank) return high === Infinity ? low : low + ((high - low) * (rank - below)) / (calls - below);
    [low, below] = [high, calls];
  }
}
