std::vector<float> weight(100), bias(10);
gradient_reducer reducer(comm, {{"weight", tensor_view(weight)}, {"bias", tensor_view(bias)}});
sampler batches({.samples = 600, .batch_size = 60});

while (const auto batch = batches.next(comm)) {
  for (const std::size_t index : {1, 0}) {  // The backward pass, over batch->indices.
    const tensor_view<float> gradient = reducer.gradient(index).view<float>();
    std::fill_n(gradient.data(), gradient.size(), 1.0F);
    reducer.mark_ready(index);  // It is reduced while the next is computed.
  }
  reducer.step([](std::size_t /*index*/, const any_view& value, const any_view& gradient) {
    const tensor_view<float> x = value.view<float>();
    const tensor_view<float> slope = gradient.view<float>();
    for (std::size_t i = 0; i < x.size(); ++i) {
      x[i] -= 0.5F * slope[i];
    }
  });
}
assert(weight[0] == -5);
