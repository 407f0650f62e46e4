"""What an instance costs an hour, with Linux on shared hardware."""

import json
from datetime import UTC, datetime
from statistics import fmean

from autoscaler_adapter.drivers import DriverError, ErrorKind
from autoscaler_adapter.drivers.backends.aws.api import Api, Json
from autoscaler_adapter.drivers.backends.aws.launches import Launch

# The Price List API has few endpoints, and each knows every region of its partition.
_PRICING_REGIONS = {"ap": "ap-south-1", "cn": "cn-northwest-1", "eu": "eu-central-1"}
_PRODUCT = {
    "operatingSystem": "Linux",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
    "tenancy": "Shared",
}


async def price_per_hour(api: Api, group: Json, launch: Launch) -> float:
    name, share = launch.type["InstanceType"], _on_demand_share(group, launch.settings)
    on_demand = await _on_demand(api, name) if share > 0 else 0.0
    spot = await _spot(api, name, group["AvailabilityZones"]) if share < 1 else 0.0
    return round(share * on_demand + (1 - share) * spot, 6)


def _on_demand_share(group: Json, settings: Json) -> float:
    if "MixedInstancesPolicy" not in group:
        market = settings.get("InstanceMarketOptions", {}).get("MarketType")
        return 0.0 if market == "spot" or settings.get("SpotPrice") else 1.0
    distribution = group["MixedInstancesPolicy"].get("InstancesDistribution", {})
    if distribution.get("OnDemandBaseCapacity", 0) >= max(group["MaxSize"], 1):
        return 1.0
    return float(distribution.get("OnDemandPercentageAboveBaseCapacity", 100) / 100)


async def _on_demand(api: Api, name: str) -> float:
    if api.region.startswith("us-gov-"):
        raise DriverError(ErrorKind.INVALID, "GovCloud has no Price List API")
    fields = _PRODUCT | {"instanceType": name, "regionCode": api.region}
    products = await api.all_of(
        "PriceList",
        "pricing",
        "get_products",
        _PRICING_REGIONS.get(api.region.partition("-")[0], "us-east-1"),
        ServiceCode="AmazonEC2",
        Filters=[{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in fields.items()],
    )
    prices = [
        float(amount)
        for product in products
        for term in json.loads(product)["terms"].get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
        for amount in dimension["pricePerUnit"].values()  # in USD, or in China in CNY
    ]
    if not any(prices):
        raise DriverError(ErrorKind.INVALID, f"AWS lists no price for {name} in {api.region}")
    return max(prices)


async def _spot(api: Api, name: str, zones: list[str]) -> float:
    """The mean of the present prices in the group's zones."""
    history = await api.all_of(
        "SpotPriceHistory",
        "ec2",
        "describe_spot_price_history",
        InstanceTypes=[name],
        ProductDescriptions=["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
        StartTime=datetime.now(UTC),
    )
    history.sort(key=lambda entry: entry["Timestamp"])
    latest = {entry["AvailabilityZone"]: float(entry["SpotPrice"]) for entry in history}
    if prices := [latest[zone] for zone in zones if zone in latest]:
        return fmean(prices)
    raise DriverError(ErrorKind.INVALID, f"AWS lists no Spot price for {name} in the group's zones")
