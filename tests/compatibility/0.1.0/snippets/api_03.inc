std::vector<float> weight(1024), bias(32);
request a = comm.allreduce_async(tensor_view(weight), {.name = "weight"});
request b = comm.allreduce_async(tensor_view(bias), {.name = "bias"});
while (!b.test()) {
  std::this_thread::yield();  // Or compute.
}
a.wait();
