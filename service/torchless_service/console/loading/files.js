// Sorts files into the parts of an upload. Each is `{ path, file }`, where the path starts at what was dropped.

const EXPORTED = /\.(pt2|b?pte|ptl|onnx)$/i;
const SCRIPTED = /\.(pth?|ts|jit|torchscript|mar)$/i;
const DATA = /[._](ptd|data|bin)$/i;
const NEITHER = /\.(json|jinja|txt|md|model|safetensors|h5|msgpack|ot|py|png|jpe?g)$|^pytorch_model.*\.bin$/i;
const MOST_SAMPLES = 200;
const NO_PROGRAM =
  "There is no program among these files. A model's files load together, so drop its program too. A browser leaves out a " +
  "folder's links, so serve a folder of Hugging Face's cache with --model-repository, or copy it with cp -rL.";

export const isProgram = (name) => EXPORTED.test(name) || SCRIPTED.test(name);

const folderOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);
const withoutSuffix = (path) => path.replace(/\.[^./]*$/, "");

/** The server knows a format by its bytes, so a file with an unusual name may be a program too. */
export function programsIn(files) {
  const tests = [
    (name) => EXPORTED.test(name),
    (name) => SCRIPTED.test(name),
    (name, path) => path === name && !DATA.test(name) && !NEITHER.test(name),
  ];
  const kinds = tests.map((test) => files.filter(({ path, file }) => test(file.name, path)));
  const programs = kinds.find((kind) => kind.length) ?? [];
  // The hub keeps variants such as model_quantized.onnx beside model.onnx.
  const areVariants = programs.every(({ file }) => /^model.*\.onnx$/.test(file.name));
  const plain = programs.filter(({ file }) => file.name === "model.onnx");
  return areVariants && plain.length ? plain : programs;
}

/** `{ stem, parts }`. `stem` is the model's name, and a part is `{ role, name, file }`. Other files are left out. */
export function partsOf(files, assetNames) {
  const programs = programsIn(files);
  if (!programs.length) throw new Error(NO_PROGRAM);
  if (programs.length > 1) {
    const paths = programs.slice(0, 5).map(({ path }) => path);
    throw new Error(`There are several programs here (${paths.join(", ")}). Drop one at a time, or its folder.`);
  }
  const [program] = programs;
  const others = files.filter((each) => each !== program);
  const folder = folderOf(program.path);
  const modelFolder = folder.replace(/(?<=\/)(onnx|\d+)\/$/i, "");
  const samples = others.filter(({ path }) => folderOf(path) === `${withoutSuffix(program.path)}.samples/`);
  const data = others.filter((each) => ["", folder].includes(folderOf(each.path)) && isDataOf(program, each));
  const part = (role) => (each) => ({ role, name: each.file.name, file: each.file });
  return {
    stem: modelFolder.split("/").at(-2) ?? withoutSuffix(program.file.name),
    parts: [
      part("program")(program),
      ...data.map(part("data")),
      ...assetsAmong(others, assetNames, [folder, modelFolder, ""]),
      ...samples.slice(0, MOST_SAMPLES).map(part("samples")),
    ],
  };
}

/** An .onnx file's data may have any name. */
function isDataOf(program, { file: { name } }) {
  const mayBeOnnx = /\.onnx$/i.test(program.path) || !isProgram(program.path);
  return /\.ptd$/i.test(name) || (mayBeOnnx && !isProgram(name) && !NEITHER.test(name));
}

/** Each is taken from the first of the folders that has it. */
function assetsAmong(files, names, folders) {
  const byPath = new Map(files.map(({ path, file }) => [path.toLowerCase(), file]));
  return names.flatMap((name) => {
    const file = folders.map((folder) => byPath.get((folder + name).toLowerCase())).find(Boolean);
    return file ? [{ role: "assets", name, file }] : [];
  });
}

/** A browser will not read a file that has changed since it was chosen, and would blame the network. */
export async function requireUnchanged(parts) {
  for (const { name, file } of parts) {
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => {
        throw new Error(`${name} has changed or moved since it was chosen. Drop it again.`);
      });
  }
}
