for (int step = 0; step <= comm.rank(); ++step) {
  float value = 4;
  comm.allreduce(tensor_view(&value, {}), {.name = "value", .op = reduce_op::average});
  assert(value == 4);
}
assert(comm.join() == 2);
