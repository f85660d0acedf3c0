// Scores two samples over coldrow.v1, and prints the outputs as JSON.
//
//   npm install && node predict.js HOST:PORT [MODEL]

const path = require("node:path");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

const PROTO = path.join(__dirname, "..", "..", "protos", "coldrow_v1.proto");
const SAMPLES = 2;
const DEADLINE_MS = 30_000;

// A typed array's bytes are what a Tensor holds, on any little-endian machine.
const tensor = (dtype, array, shape = []) => ({ dtype: `DATA_TYPE_${dtype}`, shape, data: Buffer.from(array.buffer) });

// The copy aligns the bytes, which may start anywhere in the reply.
const floats = ({ data }) => Array.from(new Float32Array(Uint8Array.from(data).buffer));

function makeRequest(metadata) {
  const dense = {};
  for (const { name, dtype, shape } of metadata.denseInputs) {
    // A size of -1 is ours to choose. The server converts values to the input's type, so ids must be whole.
    const sizes = shape.map((size) => (size < 0 ? SAMPLES : size));
    const values = new Float32Array(sizes.reduce((a, b) => a * b, 1)).fill(dtype.includes("FLOAT") ? 0.5 : 1);
    dense[name] = tensor("FLOAT32", values, sizes);
  }
  // In every feature, the first sample has the ids 0 and 1, and the second has the id 1.
  const sent = metadata.features.filter(({ computed }) => !computed);
  const sparse = sent.map(({ name, weighted }) => ({
    names: [name],
    values: tensor("INT64", BigInt64Array.of(0n, 1n, 1n)),
    lengths: tensor("INT32", Int32Array.of(2, 1)),
    ...(weighted && { weights: tensor("FLOAT32", Float32Array.of(1, 1, 1)) }),
  }));
  return { model: metadata.name, dense, sparse };
}

async function main(target, model = "") {
  if (!target) throw new Error("usage: node predict.js HOST:PORT [MODEL]");
  const definition = protoLoader.loadSync(PROTO, { longs: Number, enums: String, defaults: true });
  const { Inference } = grpc.loadPackageDefinition(definition).coldrow.v1;
  const client = new Inference(target, grpc.credentials.createInsecure());
  const call = (method, request) =>
    promisify(client[method]).call(client, request, { deadline: Date.now() + DEADLINE_MS });
  try {
    const reply = await call("Predict", makeRequest(await call("GetModel", { model })));
    const outputs = Object.entries(reply.outputs).filter(([, { dtype }]) => dtype === "DATA_TYPE_FLOAT32");
    const scores = Object.fromEntries(outputs.map(([name, output]) => [name, floats(output)]));
    console.log(JSON.stringify({ version: reply.version, scores }));
  } finally {
    client.close();
  }
}

main(...process.argv.slice(2)).catch((error) => {
  console.error(error.message);
  process.exitCode = 1;
});
