// Both translation units include every header, through these two.
#pragma once

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>
#include <hvcore/hvcore.hpp>
#include <hvcore/training.hpp>

int sum_of_ranks(hvcore::communicator<hvcore::shm_backend>& comm);
