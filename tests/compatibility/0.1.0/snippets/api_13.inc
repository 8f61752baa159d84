std::vector<float> x(comm.rank() == 2 ? 5 : 4);
try {
  comm.allreduce(tensor_view(x), {.name = "x"});
  assert(false);
} catch (const mismatch_error& problem) {
  assert(std::string(problem.what()).starts_with(
      "ranks disagree about 'x': shape is [4] on ranks 0-1, [5] on rank 2"));
}
