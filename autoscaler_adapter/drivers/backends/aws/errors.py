"""What AWS's refusals and failed launches mean."""

import re

from botocore import exceptions

from autoscaler_adapter.drivers import DriverError, ErrorKind, Fault

_THROTTLED = re.compile(r"Throttl|RequestLimitExceeded")
_THROTTLED_FOR = 1.0  # AWS sends no Retry-After
_BUSY = re.compile(r"ScalingActivityInProgress|ResourceContention")
_AUTH = re.compile(r"AccessDenied|Unauthorized|Token|Signature|AuthFailure")
_NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)

# A failed launch has only free text. Quota messages also mention capacity, so try _QUOTA first.
_QUOTA = re.compile(r"quota|(vcpu|instance|volume) ?limit|spot ?instance ?count", re.IGNORECASE)
_CAPACITY = re.compile(
    r"sufficient.*capacity|unfulfillable|no spot capacity|capacity-not-available"
    r"|SpotMaxPriceTooLow|SpotInstanceTermination|spot request price|free ?addresses",
    re.IGNORECASE,
)


def launch_fault(message: str) -> Fault:
    if _QUOTA.search(message):
        return Fault(ErrorKind.QUOTA, message)
    return Fault(ErrorKind.CAPACITY if _CAPACITY.search(message) else ErrorKind.INVALID, message)


def driver_error(error: exceptions.ClientError | exceptions.BotoCoreError) -> DriverError:
    if isinstance(error, _NO_CREDENTIALS):
        return DriverError(
            ErrorKind.AUTH, str(error), "give the adapter an IAM role or access keys"
        )
    if isinstance(error, exceptions.NoRegionError):
        return DriverError(ErrorKind.INVALID, "no AWS region is set", "add `region` to the driver")
    if not isinstance(error, exceptions.ClientError):
        return DriverError(ErrorKind.TRANSIENT, str(error))
    detail = error.response.get("Error", {})
    code, status = detail.get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
    message = f"{error.operation_name}: {code}: {detail.get('Message', '').rstrip('.')}"
    if _THROTTLED.search(code) or status == 429:
        return DriverError(ErrorKind.BUSY, message, retry_after=_THROTTLED_FOR)
    if _BUSY.search(code):
        return DriverError(ErrorKind.BUSY, message)
    if _AUTH.search(code) or status in (401, 403):
        return DriverError(ErrorKind.AUTH, message, "check the credentials and their IAM policy")
    unknown = status >= 500 or status == 408 or code.startswith("RequestTimeout")
    return DriverError(ErrorKind.TRANSIENT if unknown else ErrorKind.INVALID, message)
