// Streams a 100 MB tensor through layer norm and checks the result: npm install && node layer_norm.js [HOST:PORT]
import { once } from "node:events";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = `${import.meta.dirname}/../../proto/normd/v1/normd.proto`;
const { NormService } = grpc.loadPackageDefinition(protoLoader.loadSync(proto, { defaults: true })).normd.v1;
const client = new NormService(process.argv[2] ?? "127.0.0.1:7411", grpc.credentials.createInsecure());

const [rows, width, chunkBytes] = [25_000, 1000, 1 << 20];
const x = Float32Array.from({ length: rows * width }, () => 100 + Math.random());
const y = new Float32Array(x.length);
const stream = client.Stream();

async function upload() {
  const inputs = [{ name: "x", dtype: "DATA_TYPE_FLOAT32", shape: [rows, width] }];
  stream.write({ calls: [{ id: 1, size: x.byteLength, operation: { op: "layer_norm", inputs } }] });
  for (let at = 0; at < x.byteLength; at += chunkBytes) {
    if (!stream.write({ data: Buffer.from(x.buffer).subarray(at, at + chunkBytes) })) await once(stream, "drain");
  }
  stream.end();
}

// With one call and one output, the payloads are y from end to end.
async function download() {
  let at = 0;
  for await (const { results, data } of stream) {
    for (const { error } of results) if (error) throw new Error(error.message);
    at += data.copy(Buffer.from(y.buffer), at);
  }
}

await Promise.all([upload(), download()]); // read while writing
client.close();

let worst = 0;
for (let start = 0; start < x.length; start += width) {
  const row = x.subarray(start, start + width);
  const mean = row.reduce((sum, value) => sum + value) / width;
  const rstd = 1 / Math.sqrt(row.reduce((sum, value) => sum + (value - mean) ** 2, 0) / width + 1e-5);
  row.forEach((value, i) => (worst = Math.max(worst, Math.abs(y[start + i] - (value - mean) * rstd))));
}
console.log(`normalized ${x.byteLength / 1e6} MB; the worst error is ${worst.toExponential(1)}`);
process.exitCode = worst < 1e-5 ? 0 : 1;
