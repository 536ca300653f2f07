# Time cases of cases.toml with one R package, by the protocol of worker.py: Rscript worker.R PACKAGE.
MIN_TOTAL_SECONDS <- 0.5
MAX_WARMUP_SECONDS <- 10
FORMULA <- y ~ x1 + x2 + x3 + x4 + x5

suppressMessages(library(commandArgs(TRUE)[1], character.only = TRUE))
data <- as.data.frame(nanoparquet::read_parquet("data.parquet"))
fixest::setFixest_notes(FALSE)
fixest::setFixest_nthreads(if (nrow(data) < 1000) 1 else parallel::detectCores())

# Evaluate `code` once. Returns the seconds, and the value if that is one number.
time_once <- function(code) {
  start <- Sys.time()
  value <- suppressWarnings(eval(code, globalenv()))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  list(seconds = seconds, value = if (is.double(value) && length(value) == 1) unname(value) else NA)
}

# Returns the median time of the runs after a warm-up, or the warm-up's if it reaches MAX_WARMUP_SECONDS.
time_expression <- function(code) {
  warmup <- time_once(code)
  if (warmup$seconds >= MAX_WARMUP_SECONDS) return(warmup)
  durations <- c()
  while (sum(durations) < MIN_TOTAL_SECONDS) {
    durations <- c(durations, time_once(code)$seconds)
  }
  list(seconds = median(durations), value = warmup$value)
}

input <- file("stdin", "r")
cat("{}\n")  # signals that start-up is complete
while (length(line <- readLines(input, 1))) {
  code <- parse(text = jsonlite::fromJSON(line)[2])  # no R case has a setup
  cat(jsonlite::toJSON(time_expression(code), auto_unbox = TRUE, digits = NA), "\n")
}
