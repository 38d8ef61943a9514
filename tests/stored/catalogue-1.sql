-- A catalogue of format 1, of one simulated trace.
PRAGMA application_id = 1853056103;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE "causes" (
   "key" TEXT,
   "cause" TEXT,
   "time_ns" INTEGER,
   PRIMARY KEY ("key", "cause")
);
INSERT INTO "causes" VALUES('simulated-healthy-edce4c0b82','compute',145680558);
INSERT INTO "causes" VALUES('simulated-healthy-edce4c0b82','h2d_transfer',1018000);
INSERT INTO "causes" VALUES('simulated-healthy-edce4c0b82','launch_overhead',823801);
CREATE TABLE "kernels" (
   "key" TEXT,
   "name" TEXT,
   "count" INTEGER,
   "total_ns" INTEGER,
   PRIMARY KEY ("key", "name")
);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','ampere_bf16_s16816gemm_bf16_128x128_nt',48,29770759);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','ampere_bf16_s16816gemm_bf16_128x128_nn',48,26446909);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','ampere_bf16_s16816gemm_bf16_128x128_tn',48,25546385);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','ampere_sgemm_128x64_nn',48,19303511);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::softmax_backward<float>(T1 *, int)',48,6973834);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::softmax_forward<float>(T1 *, int)',48,6499801);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::vectorized_elementwise_kernel<(int)4, at::native::GeluBackwardFunctor>(int, T2)',48,5343044);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::multi_tensor_apply_kernel<at::native::FusedAdamMathFunctor>(T1)',24,5295294);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::layer_norm_kernel<float>(int, const T1 *)',48,5288977);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::layer_norm_backward<float>(int, const T1 *)',48,4931320);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::vectorized_elementwise_kernel<(int)4, at::native::AddFunctor>(int, T2)',48,4667124);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::vectorized_elementwise_kernel<(int)4, at::native::GeluFunctor>(int, T2)',48,4039016);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::embedding_kernel<float>(const long *, T1 *)',12,1022124);
INSERT INTO "kernels" VALUES('simulated-healthy-edce4c0b82','void at::native::nll_loss_forward_kernel<float>(T1 *, int)',12,552460);
CREATE TABLE "profiles" (
   "key" TEXT PRIMARY KEY,
   "name" TEXT,
   "path" TEXT,
   "status" TEXT,
   "error" TEXT,
   "report" TEXT,
   "sha256" TEXT,
   "bottleneck" TEXT,
   "gpu" TEXT,
   "gpu_count" INTEGER,
   "window_ns" INTEGER,
   "step_ns" INTEGER,
   "recoverable_ns" INTEGER,
   "idle_share" REAL,
   "speedup" REAL,
   "recoverable_cost" REAL,
   "top_fix" TEXT,
   "warnings" TEXT,
   "signature" TEXT
);
INSERT INTO "profiles" VALUES('simulated-healthy-edce4c0b82','simulated-healthy.sqlite','/profiles/simulated-healthy.sqlite','ok',NULL,'reports/simulated-healthy-edce4c0b82.html','524e6c1a6f9679739ec2fbc0030cb1862fa4ff9e90392783e5048fa286f74684','gpu_bound','Simulated A100-SXM4-40GB',1,147522359,12293530,9042720,0.0056,1.0653,NULL,'Move matrix work to the tensor cores','','d542cc016cd36c8688659dd063b979454e5b77da1caf6d4ab46298893ba61706');
COMMIT;
