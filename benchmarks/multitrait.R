# BGLR's Multitrait on X.txt and Y.txt, in the working directory. Prints its CPU seconds, and
# writes the draws of the coefficients to draws.bin, with the draw varying fastest.
library(BGLR)
set.seed(0)
# The numbers of warm-up iterations and of draws.
iteration_counts <- as.integer(commandArgs(trailingOnly = TRUE))
X <- as.matrix(read.table("X.txt"))
Y <- as.matrix(read.table("Y.txt"))
terms <- list(list(X = X, model = "BRR", saveEffects = TRUE))
time <- system.time(
  Multitrait(
    Y, terms,
    nIter = sum(iteration_counts), burnIn = iteration_counts[1], thin = 1, verbose = FALSE
  )
)
writeBin(as.vector(readBinMatMultitrait("ETA_1_beta.bin")), "draws.bin")
cat("\n", time[["user.self"]] + time[["sys.self"]], "\n")
