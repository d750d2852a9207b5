"""The same training under SecAgg+. To run it, name the two secure apps in pyproject.toml."""

from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp

from ml_adapters.flower import TracedWorkflow  # zkcred

from . import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(
        fraction_evaluate=0,
        min_available_clients=4,
        initial_parameters=ndarrays_to_parameters(task.new_model()),
    )
    config = ServerConfig(num_rounds=int(context.run_config["rounds"]))
    secure = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.7)
    workflow = DefaultWorkflow(fit_workflow=secure)
    traced = TracedWorkflow(workflow, "~/zkcred-registry")  # zkcred
    traced(grid, LegacyContext(context, config, strategy))
