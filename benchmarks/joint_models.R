# gllvm or Hmsc with two latent factors, on X.txt and Y.txt in the working directory. Prints the
# seconds of the fit. Writes two matrices in the shape of Y: the probability of y > 0 to
# positive.txt, and the probability of each response in test.txt to density.txt.
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
is_binary <- arguments[2] == "bernoulli"
library(package, character.only = TRUE)
set.seed(0)
X <- as.data.frame(scale(read.table("X.txt")))
Y <- as.matrix(read.table("Y.txt"))
test <- as.matrix(read.table("test.txt"))
factor_count <- 2

# The probabilities are those at gllvm's point estimates of the parameters and the factors.
run_gllvm <- function() {
  family <- if (is_binary) "binomial" else "negative.binomial"
  time <- system.time(model <- gllvm(Y, X, family = family, num.lv = factor_count))
  mean <- predict(model, type = "response")
  compute_density <- function(y) {
    if (is_binary) {
      return(dbinom(y, 1, mean))
    }
    dnbinom(y, size = rep(1 / model$params$phi, each = nrow(Y)), mu = mean)
  }
  list(time = time, compute_density = compute_density)
}

# The probabilities are means over 250 draws, from one chain of 2,000 iterations.
run_hmsc <- function() {
  design <- data.frame(row = factor(seq_len(nrow(Y))))
  level <- setPriors(HmscRandomLevel(units = design$row), nfMin = factor_count, nfMax = factor_count)
  model <- Hmsc(
    Y,
    XFormula = ~., XData = X, studyDesign = design, ranLevels = list(row = level),
    distr = if (is_binary) "probit" else "lognormal poisson"
  )
  time <- system.time(
    model <- sampleMcmc(model, samples = 250, thin = 4, transient = 1000, nChains = 1, verbose = 0)
  )
  draws <- poolMcmcChains(model$postList)
  compute_draw_density <- function(draw, y) {
    eta <- model$X %*% draw$Beta + draw$Eta[[1]][model$Pi[, 1], ] %*% draw$Lambda[[1]]
    if (is_binary) {
      return(dbinom(y, 1, pnorm(eta)))
    }
    residual_sd <- rep(sqrt(draw$sigma), each = nrow(Y))
    nodes <- qnorm((seq_len(20) - runif(1)) / 20) # a stratified sample of the normal residual
    compute_mean(nodes, function(node) dpois(y, exp(eta + node * residual_sd)))
  }
  compute_density <- function(y) compute_mean(draws, function(draw) compute_draw_density(draw, y))
  list(time = time, compute_density = compute_density)
}

compute_mean <- function(items, evaluate) {
  Reduce(function(total, item) total + evaluate(item), items, 0) / length(items)
}

write_matrix <- function(values, path) {
  write.table(matrix(values, nrow(Y)), path, row.names = FALSE, col.names = FALSE)
}

result <- if (package == "gllvm") run_gllvm() else run_hmsc()
write_matrix(1 - result$compute_density(0 * test), "positive.txt")
write_matrix(result$compute_density(test), "density.txt")
cat("\n", result$time[["elapsed"]], "\n")
