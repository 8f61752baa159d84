// Two translation units include every CPU header through this one.
#pragma once

#include <hvcore/backends/any.hpp>
#include <hvcore/elastic.hpp>
#include <hvcore/hvcore.hpp>
#include <hvcore/training.hpp>
