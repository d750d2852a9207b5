from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import Config, NDArrays

from ml_adapters.flower import TracedClientApp  # zkcred: was "from flwr.clientapp import ClientApp"

from . import task


class SpiralsClient(NumPyClient):
    def __init__(self, partition: int) -> None:
        self.points, self.labels = task.load_data(partition)

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        task.train(parameters, self.points, self.labels)
        return parameters, len(self.labels), {}


def client_fn(context: Context) -> Client:
    return SpiralsClient(int(context.node_config["partition-id"])).to_client()


app = TracedClientApp(client_fn, mods=[secaggplus_mod])  # zkcred: was "ClientApp(...)"
