std::vector<float> storage(24);
float loss = 0;

tensor_view flat(storage);                              // Any contiguous range.
tensor_view matrix(storage.data(), {4, 6});             // Row-major.
tensor_view transposed(storage.data(), {6, 4}, {1, 6}); // Strides count elements.
tensor_view column(&storage[2], {4}, {6});
tensor_view scalar(&loss, {});

assert(matrix.extent(1) == 6 && column.size() == 4 && !transposed.is_contiguous());
